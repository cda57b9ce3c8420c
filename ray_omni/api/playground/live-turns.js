// Turns the events of a live call into messages, and tells the server how much of an answer was heard.

import { Answer } from "./answer.js";
import { turns } from "./conversation.js";
import { OPTIONAL } from "./live-socket.js";
import { $, changed, notify, seconds } from "./page.js";
import { SpokenQuestion } from "./question.js";
import { blame, dataUrl, textOf } from "./requests.js";
import { serves } from "./server.js";
import { silence } from "./speaker.js";

// A WebSocket message may hold 16 MiB, and base64 adds a third.
const MAX_IMAGE_BYTES = 11 * 2 ** 20;
const ENDINGS = {
  cancelled: "Interrupted.",
  incomplete: "Reached the length limit.",
  failed: "Cut short by an error.",
};

function toContent({ role, parts }) {
  const toEntry = async (part, index) => {
    const isSent = part.kind === "image" && part.file.size <= MAX_IMAGE_BYTES;
    const image_url = isSent && (part.url ?? (await dataUrl(part.file).catch(() => null)));
    if (image_url) return { type: "input_image", image_url };
    return { type: role === "user" ? "input_text" : "output_text", text: textOf(part, index, parts) };
  };
  return Promise.all(parts.map(toEntry));
}

const hasPicture = message => message.parts.some(part => part.kind === "image");
const isTold = message => !message.forgotten && message.parts.some(part => part.file || part.text);

export class LiveTurns {
  isHearing = false;
  #send;
  #clock;
  /** The messages that each of the server's items stands for. */
  #items = new Map();
  /** The turns from before the call, by the id of the event that sent them. */
  #earlier = new Map();
  #isClosed = false;
  #turnStartMs = 0;
  #voiceEnd = null;
  /** The latest answer, its item's `id`, and whether it `isSpoken` or `wasCut`. */
  #reply = null;

  constructor(send, clock) {
    this.#send = send;
    this.#clock = clock;
  }

  get isAnswering() {
    return this.#reply?.answer.ended === false;
  }

  /** Gives the server whatever it lacks of the conversation on screen. `itemIds` are the items that it has. */
  async catchUp(itemIds) {
    // The server keeps a call only as text. So from the first item that it lacks or that had a picture, all are sent.
    const isKept = ([id, messages]) => itemIds.includes(id) && !messages.some(hasPicture);
    const entries = [...this.#items].filter(([, messages]) => messages.some(isTold));
    const firstLost = entries.findIndex(entry => !isKept(entry));
    if (itemIds.length && firstLost < 0) return;
    const kept = entries.slice(0, Math.max(firstLost, 0));
    this.#items = new Map(kept);
    for (const id of itemIds) {
      if (!this.#items.has(id)) this.#send("conversation.item.delete", { item_id: id, event_id: OPTIONAL });
    }
    for (const turn of turns(kept.flatMap(([, messages]) => messages))) {
      const id = `earlier_${this.#earlier.size}`;
      this.#items.set(id, turn.messages);
      this.#earlier.set(id, turn);
      const item = { id, type: "message", role: turn.role, content: await toContent(turn) };
      this.#send("conversation.item.create", { event_id: id, item });
    }
  }

  handle(event) {
    // After the call's end, only the cut of its last answer still matters.
    if (!this.#isClosed || event.type === "conversation.item.retrieved") this.#handlers[event.type]?.(event);
  }

  #handlers = {
    "input_audio_buffer.speech_started": ({ item_id, audio_start_ms }) => {
      this.isHearing = true;
      this.#turnStartMs = audio_start_ms;
      this.interrupt();
      if (!this.#items.has(item_id)) this.#items.set(item_id, [new SpokenQuestion()]);
      $("scroller").scrollTop = 0;
    },
    "input_audio_buffer.speech_stopped": ({ audio_end_ms }) => {
      this.isHearing = false;
      this.#voiceEnd = this.#clock.voiceEnd(this.#turnStartMs, audio_end_ms);
      changed();
    },
    "conversation.item.input_audio_transcription.delta": ({ item_id, delta }) => {
      this.#items.get(item_id)?.[0].addHeard(delta);
    },
    "conversation.item.input_audio_transcription.completed": ({ item_id, transcript }) => {
      this.#items.get(item_id)?.[0].showHeard(transcript.trim());
    },
    "conversation.item.input_audio_transcription.failed": ({ item_id }) => this.#items.get(item_id)?.[0].showUnheard(),
    "conversation.item.deleted": ({ item_id }) => {
      if (serves("chat/completions")) this.#items.get(item_id)?.forEach(message => message.forget());
    },
    "conversation.item.retrieved": ({ item }) => this.#items.get(item.id)?.[0].cutTo(item.content[0]?.transcript ?? ""),
    "response.created": ({ response }) => {
      const answer = new Answer(this.#voiceEnd, { live: true });
      this.#reply = { answer, isSpoken: response.output_modalities.includes("audio") };
      if (!$("speak").checked) silence();
      changed();
    },
    "response.output_item.added": ({ item }) => {
      this.#reply.id = item.id;
      this.#items.set(item.id, [this.#reply.answer]);
    },
    "response.output_text.delta": ({ delta }) => this.#reply.answer.addText(delta),
    "response.output_audio_transcript.delta": ({ delta }) => this.#reply.answer.addText(delta),
    "response.output_audio.delta": ({ delta }) => this.#reply.answer.addSound(delta),
    "response.done": ({ response }) => {
      if (response.status === "failed") this.#report(response.status_details.error);
      this.#end(response.status, response.timings);
    },
    error: ({ error }) => error.event_id === OPTIONAL || this.#report(error),
  };

  #report(error) {
    const turn = this.#earlier.get(error.event_id);
    turn?.messages.forEach(message => message.forget());
    const { part, message } = blame(error, turn?.parts[error.param?.match(/^item\.content\[(\d+)]/)?.[1]]);
    notify(part ? `${part.file.name}: ${message}` : message);
  }

  #end(status, timings) {
    const { answer, wasCut } = this.#reply;
    answer.end(this.#describe(ENDINGS[wasCut ? "cancelled" : status]), timings);
    // The user went on speaking, so there was no answer.
    if (answer.isEmpty && status === "cancelled") answer.remove();
  }

  #describe(ending) {
    const { delay } = this.#reply.answer;
    const measured = delay !== null && `Spoke ${seconds(delay)} after your voice stopped.`;
    return [measured, ending].filter(Boolean).join(" ") || "Finished.";
  }

  /** Stops the answer. Sound arrives faster than it plays, so the server is told where it was cut. */
  interrupt() {
    const { answer, id, isSpoken, wasCut } = this.#reply ?? {};
    if (answer && !wasCut && (!answer.ended || answer.playback.playing)) {
      this.#reply.wasCut = true;
      if (answer.ended) answer.note = this.#describe(ENDINGS.cancelled);
      else this.#send("response.cancel", { event_id: OPTIONAL });
      // An answer that was silenced is being read, and stays whole.
      if (id && isSpoken && !answer.playback.stopped) {
        const item = { item_id: id, event_id: OPTIONAL };
        const audio_end_ms = Math.floor(1000 * answer.playback.secondsPlayed);
        this.#send("conversation.item.truncate", { ...item, content_index: 0, audio_end_ms });
        this.#send("conversation.item.retrieve", item);
        // If the connection is gone, the server's own cut never comes.
        if (this.#isClosed) answer.cutByEstimate();
      }
    }
    silence();
    changed();
  }

  /** The connection was lost. An answer that had arrived whole plays on, and any other ends where it is. */
  suspend() {
    this.isHearing = false;
    if (this.isAnswering) {
      const { answer, isSpoken } = this.#reply;
      if (isSpoken && !answer.playback.stopped) answer.cutByEstimate();
      this.interrupt();
      this.#end("cancelled");
    }
    this.#settleQuestions();
    changed();
  }

  /** Leaves on screen only what is in the conversation. */
  close() {
    this.#isClosed = true;
    this.interrupt();
    if (this.isAnswering) this.#end("cancelled");
    this.#settleQuestions();
  }

  #settleQuestions() {
    for (const [message] of this.#items.values()) {
      if (message.settled !== false) continue;
      if (message.element.nextElementSibling || message.parts.length) message.showUnheard();
      else message.remove();
    }
  }
}
