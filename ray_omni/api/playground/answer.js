// An answer: its text and sound as they arrive, its timeline, and the ways to keep it.

import { Message } from "./conversation.js";
import { add, addButton, announce, changed, now } from "./page.js";
import { fromBase64, toWav } from "./pcm.js";
import { newPlayback, replay, wake } from "./speaker.js";
import { addTimeline, drawTimeline } from "./timeline.js";

// The server is often on this machine, and needs the CPU most while it answers.
const REDRAW_MS = 200;
// This is a slow pace of speech, so that an estimate keeps too few words and not too many.
const CHARACTERS_PER_SECOND = 12;

export class Answer extends Message {
  text = "";
  ended = false;
  playback = newPlayback();
  #chunks = [];
  #arrivals = { "text received": [], "audio received": [] };
  #timings;
  #redraw = null;
  #line = add(this.element, "p", { className: "text" });
  #timeline = addTimeline(this.element);
  #footer = add(this.element, "footer", { className: "row" });
  #note = add(this.#footer, "p", { className: "note", textContent: "Working…" });

  /** The timeline counts from `origin`, on the page's clock. Without one, it has only the server's marks. */
  constructor(origin, { live = false } = {}) {
    super("assistant");
    Object.assign(this, { origin, live });
  }

  get isEmpty() {
    return !this.text && !this.#chunks.length;
  }

  /** Seconds from the origin to the first sound from the loudspeaker. */
  get delay() {
    return this.origin === null || this.playback.began === null ? null : this.playback.began - this.origin;
  }

  set note(text) {
    this.#note.textContent = text;
  }

  addText(text) {
    this.text += text;
    this.parts = [{ text: this.text }];
    this.#line.append(text);
    this.#arrived("text received");
  }

  addSound(base64) {
    this.#chunks.push(fromBase64(base64));
    this.playback.play(this.#chunks.at(-1));
    this.#arrived("audio received");
  }

  /** Keeps only the start of the text in the conversation, and dims the rest. */
  cutTo(heard) {
    this.parts = [{ text: heard }];
    this.#line.replaceChildren(heard);
    add(this.#line, "span", { className: "unheard", title: "Not spoken", textContent: this.text.slice(heard.length) });
    changed();
  }

  /** Keeps about the words that have been played. Only the server knows exactly which those are. */
  cutByEstimate() {
    const start = this.text.slice(0, CHARACTERS_PER_SECOND * this.playback.secondsPlayed + 1);
    this.cutTo(start.includes(" ") ? start.slice(0, start.lastIndexOf(" ")) : "");
  }

  /** Shows an answer from before a reload, whose sound is gone. */
  restore(text, heard) {
    this.addText(text);
    if (heard !== text) this.cutTo(heard);
    Object.assign(this, { ended: true, note: "" });
    this.#offerText();
  }

  /** Only the first call counts, so nothing relabels a finished answer. */
  end(note, timings) {
    if (this.ended) return;
    Object.assign(this, { ended: true, note });
    this.#timings = timings;
    this.#draw();
    if (this.#chunks.length) {
      addButton(this.#footer, "Replay", () => this.#replay());
      this.#offer("Save audio", "answer.wav", () => toWav(this.#chunks));
    }
    this.#offerText();
    // A screen reader should not talk over a spoken answer.
    if (!this.playback.playing) announce(this.playback.began === null ? `${this.text} ${note}`.trim() : note);
    changed();
  }

  #replay() {
    wake();
    replay(this.#chunks, this.playback);
  }

  #offerText() {
    if (this.text) this.#offer("Save text", "answer.txt", () => new Blob([this.text], { type: "text/plain" }));
  }

  #offer(label, download, makeBlob) {
    let href;
    addButton(this.#footer, label, () => {
      href ??= this.urlOf(makeBlob());
      Object.assign(document.createElement("a"), { href, download }).click();
    });
  }

  #arrived(row) {
    if (this.origin !== null) this.#arrivals[row].push(now() - this.origin);
    this.#redraw ??= setTimeout(() => this.#draw(), REDRAW_MS);
  }

  #draw() {
    this.#redraw = null;
    const played = this.live && this.delay !== null ? { "audio played": [this.delay] } : {};
    drawTimeline(this.#timeline, { ...this.#arrivals, ...played }, this.#timings, this.live);
  }
}
