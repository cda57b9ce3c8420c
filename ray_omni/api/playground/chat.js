// Sends the draft, and deals with how that ends.

import { Answer } from "./answer.js";
import * as conversation from "./conversation.js";
import * as draft from "./draft.js";
import { $, changed, dismiss, notify, now, seconds } from "./page.js";
import { Question } from "./question.js";
import { fitsAlone, isOverLimit, ownerOf, respond } from "./requests.js";
import { model, serves, transcribe } from "./server.js";
import { pauseClips, silence } from "./speaker.js";

const TOO_LONG = "This chat has grown too long for the model.";

let current = null;

export const isAnswering = () => current !== null;

/** The question stays in the conversation, with as much of the answer as there is. */
export function stop() {
  silence();
  current?.request.abort();
  current?.answer.end("Interrupted.");
  current = null;
  changed();
}

/** The draft stays, so that a message which did not fit can be sent in the new chat. */
export function startAgain() {
  stop();
  conversation.clear();
  dismiss();
}

export async function send() {
  const parts = await draft.take();
  if (!parts.length) return;
  stop();
  pauseClips();
  dismiss();
  // Copies, so that a refused message goes back to the draft as it was.
  const question = new Question(parts.map(part => ({ ...part }))), turns = conversation.turns();
  const answer = new Answer(now()), request = new AbortController();
  current = { request, answer };
  $("scroller").scrollTop = 0;
  changed();
  try {
    finish(answer, await respond(turns, question, answer, request.signal));
  } catch (error) {
    const hasHistory = serves("chat/completions") && turns[0].messages[0] !== question;
    error.isChatsFault = hasHistory && isOverLimit(error) && (await fitsAlone(question, request.signal));
    if (!request.signal.aborted) fail(error, turns, question, answer, parts);
    // The server may still be answering a clip that had no words.
    request.abort();
  }
  if (current?.request === request) current = null;
  changed();
  if (serves("chat/completions") && serves("audio/transcriptions")) await showWhatWasHeard(question);
}

function finish(answer, { reason, timings, usage }) {
  const ending = reason === "length" ? "Reached the length limit" : "Finished";
  answer.end(`${ending} in ${seconds(now() - answer.origin)}.`, timings);
  if (reason === "length" && model.max_model_len && usage?.total_tokens >= model.max_model_len - 1) {
    const remedies = { "Forget the older half": conversation.forgetOlderHalf, "Start a new chat": startAgain };
    notify(`${TOO_LONG} The answer was cut short.`, remedies);
  }
}

function fail(error, turns, question, answer, parts) {
  if (!answer.isEmpty) {
    answer.end("Cut short by an error.");
    return notify(error.message);
  }
  answer.remove();
  question.remove();
  if (error.code === "no_words") return notify(error.message);
  draft.restore(parts);
  notify(...advise(error, turns, question));
}

/** What to tell the user about a message that got no answer, and what to offer. */
function advise(error, turns, question) {
  const { code, message, part } = error;
  if (error.isChatsFault) {
    const makeRoom = () => {
      conversation.forgetOlderHalf();
      send();
    };
    return [`${TOO_LONG} ${message}`, { "Forget the older half and send": makeRoom, "Start a new chat": startAgain }];
  }
  if (part && !question.parts.includes(part)) {
    // Its question was stopped before the server had looked at it. It would spoil every later one.
    ownerOf(turns, part).refuse(part);
    return [`${part.file.name}: ${message} It is now left out of the chat.`, { "Send again": send }];
  }
  if (part) return [`${part.file.name}: ${message}`];
  if (isOverLimit(error)) return [`This message is too long. Shorten it, or attach less. ${message}`];
  return [message, code === "invalid_request" ? {} : { "Send again": send }];
}

/** A model that takes sound directly gives no transcripts, so they are asked for once the answer is out of the way. */
async function showWhatWasHeard(question) {
  for (const part of question.parts) {
    if (part.kind !== "audio" || part.heard !== undefined || !question.element.isConnected) continue;
    // The answer stands without its caption.
    await transcribe(part.file).then(({ text }) => question.showHeard(part, text), () => {});
  }
}
