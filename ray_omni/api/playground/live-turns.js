// Turns the events of a live call into messages, and tells the server how much of an answer was heard.

import { Answer } from "./answer.js";
import { turns } from "./conversation.js";
import { $, changed, notify, seconds } from "./page.js";
import { SpokenQuestion } from "./question.js";
import { dataUrl } from "./requests.js";
import { silence } from "./speaker.js";

/** The id of events that may be refused without harm, such as a cancel that crosses the answer's end. */
export const OPTIONAL = "optional";
// A WebSocket message may hold 16 MiB, and base64 adds a third.
const MAX_IMAGE_BYTES = 11 * 2 ** 20;

async function toContent(role, { text, heard, kind, file }) {
  if (kind === "image" && file.size <= MAX_IMAGE_BYTES) return { type: "input_image", image_url: await dataUrl(file) };
  return { type: role === "user" ? "input_text" : "output_text", text: text ?? `${heard ?? `[${file.name}]`}\n` };
}

export class LiveTurns {
  isHearing = false;
  #send;
  #clock;
  /** The messages that each of the server's items stands for. */
  #items = new Map();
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

  /** Gives the server the conversation so far. */
  async catchUp() {
    for (const [index, { role, parts, messages }] of turns().entries()) {
      const id = `earlier_${index}`, content = await Promise.all(parts.map(part => toContent(role, part)));
      this.#items.set(id, messages);
      this.#send("conversation.item.create", { item: { id, type: "message", role, content } });
    }
  }

  handle(event) {
    this.#handlers[event.type]?.(event);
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
    "conversation.item.input_audio_transcription.completed": ({ item_id, transcript }) => {
      this.#items.get(item_id)?.[0].showHeard(transcript.trim());
    },
    "conversation.item.input_audio_transcription.failed": ({ item_id }) => this.#items.get(item_id)?.[0].showUnheard(),
    "conversation.item.deleted": ({ item_id }) => this.#items.get(item_id)?.forEach(message => message.forget()),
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
    "response.done": ({ response }) => this.#end(response.status, response.timings),
    error: ({ error }) => error.event_id === OPTIONAL || notify(error.message),
  };

  #end(status, timings) {
    const { answer, wasCut } = this.#reply;
    const endings = { cancelled: "Interrupted.", incomplete: "Reached the length limit.", failed: "Cut short by an error." };
    answer.end(this.#describe(wasCut ? "Interrupted." : endings[status]), timings);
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
      if (answer.ended) answer.note = this.#describe("Interrupted.");
      else this.#send("response.cancel", { event_id: OPTIONAL });
      // An answer that was silenced is being read, and stays whole.
      if (id && isSpoken && !answer.playback.stopped) {
        const item = { item_id: id, event_id: OPTIONAL }, audio_end_ms = Math.floor(1000 * answer.playback.secondsPlayed);
        this.#send("conversation.item.truncate", { ...item, content_index: 0, audio_end_ms });
        this.#send("conversation.item.retrieve", item);
      }
    }
    silence();
    changed();
  }

  /** Leaves on screen only what is in the conversation. */
  close() {
    silence();
    if (this.isAnswering) this.#end("cancelled");
    for (const [message] of this.#items.values()) {
      if (message.settled !== false) continue;
      if (message.element.nextElementSibling) message.showUnheard();
      else message.remove();
    }
  }
}
