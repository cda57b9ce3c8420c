// Gets an answer from whichever route the model has. Each function returns `{ reason, timings, usage }`.

import { $ } from "./page.js";
import { events, Failure, serves, transcribe, watched } from "./server.js";

const noWords = () => new Failure({ message: "No words were heard in that. Check the microphone.", code: "no_words" });
/** A longer clip is not worth decoding only to see whether it is silent. */
const MAX_CHECKED_BYTES = 4 * 2 ** 20;
/** 60 dB below full scale. */
const SILENCE = 0.001;

async function isSilent({ kind, file }) {
  if (kind !== "audio" || file.size > MAX_CHECKED_BYTES) return false;
  const decoder = new OfflineAudioContext({ length: 1, sampleRate: 16000 });
  // The server reads formats that a browser cannot.
  const sound = await file.arrayBuffer().then(bytes => decoder.decodeAudioData(bytes)).catch(() => null);
  if (!sound) return false;
  const channels = Array.from({ length: sound.numberOfChannels }, (_, channel) => sound.getChannelData(channel));
  return channels.every(samples => samples.every(sample => Math.abs(sample) < SILENCE));
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Failure({ message: "The file can no longer be read." }));
    // A recording's type can hold a comma, which would end a data URL's header early.
    reader.readAsDataURL(file.slice());
  });
}

/** A part as text, on a line of its own if it stands for a file. */
export function textOf({ text, heard, file }, index, parts) {
  return text ?? (heard ?? `[${file.name}]`) + (index + 1 < parts.length ? "\n" : "");
}

/** Marks a failure as the fault of one attachment, and takes the API's name for it out of the message. */
export function blame(error, part) {
  if (part?.file) Object.assign(error, { part, message: error.message.replace(`${error.param}: `, "") });
  return error;
}

async function toWire(part, index, parts) {
  // A model with a listener reads only the transcript, so it need not hear a clip twice.
  if (!part.file || part.isTranscribed) return { type: "text", text: textOf(part, index, parts) };
  part.url ??= await dataUrl(part.file).catch(error => Promise.reject(blame(error, part)));
  return { type: `${part.kind}_url`, [`${part.kind}_url`]: { url: part.url } };
}

export const ownerOf = (turns, part) => turns.flatMap(turn => turn.messages).find(({ parts }) => parts.includes(part));

const toMessage = async ({ role, parts }) => ({ role, content: await Promise.all(parts.map(toWire)) });

/** Whether a refusal is for the size of what was sent. */
export function isOverLimit({ code, message }) {
  return ["context_length_exceeded", "request_too_large"].includes(code) || /max_items|max_decoded_bytes/.test(message);
}

/** Whether the server would take this question in a new chat. Only the server knows how much room it has. */
export async function fitsAlone(question, signal) {
  try {
    const body = { messages: [await toMessage(question)], modalities: ["text"], max_tokens: 1, stream: true };
    await watched(signal, async signal => {
      for await (const event of events("chat/completions", body, signal)) void event;
    });
  } catch (error) {
    return !isOverLimit(error);
  }
  return true;
}

async function chat(turns, question, answer, signal) {
  // A model that takes sound itself gives no transcripts, and may well be asked about music. Only silence is no question.
  if ((await Promise.all(question.parts.map(isSilent))).every(Boolean)) throw noWords();
  const audio = { voice: $("voice").value, format: "pcm16" };
  const body = {
    messages: await Promise.all(turns.map(toMessage)),
    ...($("speak").checked ? { modalities: ["text", "audio"], audio } : { modalities: ["text"] }),
    stream: true,
    stream_options: { include_usage: true },
    return_timings: true,
    return_transcripts: true,
  };
  const clips = turns.flatMap(turn => turn.parts).filter(part => part.kind === "audio" && !part.isTranscribed);
  const ending = {};
  try {
    for await (const { choices: [choice], transcripts, timings, usage } of events("chat/completions", body, signal)) {
      transcripts?.forEach((text, index) => {
        ownerOf(turns, clips[index]).showHeard(clips[index], text);
        Object.assign(clips[index], { isTranscribed: true, url: undefined });
      });
      if (transcripts?.length && question.parts.every(part => part.heard?.trim() === "")) throw noWords();
      if (choice?.delta.content) answer.addText(choice.delta.content);
      if (choice?.delta.audio?.data) answer.addSound(choice.delta.audio.data);
      Object.assign(ending, { reason: choice?.finish_reason ?? ending.reason, timings, usage });
    }
  } catch (error) {
    const [, turn, part] = error.param?.match(/^messages\[(\d+)]\.content\[(\d+)]/) ?? [];
    throw blame(error, turns[turn]?.parts[part]);
  }
  return ending;
}

async function readAloud([{ text }], answer, signal) {
  const voice = $("voice").value;
  const body = { input: text, voice, response_format: "pcm", stream_format: "sse", return_timings: true };
  for await (const { audio, finish_reason: reason, timings } of events("audio/speech", body, signal)) {
    if (reason) return { reason, timings };
    answer.addSound(audio);
  }
}

async function writeDown(parts, answer, signal) {
  const results = [];
  for (const part of parts) {
    results.push(await transcribe(part.file, signal).catch(error => Promise.reject(blame(error, part))));
  }
  answer.addText(results.map(({ text }) => text || "(no words)").join("\n"));
  // Each file is a request of its own, and their timings share no origin.
  return results.length === 1 ? { timings: results[0].timings } : {};
}

/** Fills `answer`. A model that does not chat reads the question aloud, or writes its recordings down. */
export function respond(turns, question, answer, signal) {
  return watched(signal, signal => {
    if (serves("chat/completions")) return chat(turns, question, answer, signal);
    return (serves("audio/speech") ? readAloud : writeDown)(question.parts, answer, signal);
  });
}
