// What the user said, typed or attached.

import { Message } from "./conversation.js";
import { add } from "./page.js";

const NO_WORDS = "(no words)";

export class Question extends Message {
  #figures = new Map();

  constructor(parts) {
    super("user");
    this.parts = parts;
    for (const part of parts) {
      if (part.file) this.#preview(part);
      else add(this.element, "p", { textContent: part.text });
    }
  }

  #preview(part) {
    const figure = add(this.element, "figure"), { kind, file } = part;
    const properties = kind === "image" ? { alt: file.name } : { controls: true, ariaLabel: file.name };
    const media = add(figure, kind === "image" ? "img" : kind, { ...properties, src: this.urlOf(file) });
    // The server reads formats that a browser cannot show.
    media.onerror = () => media.remove();
    add(figure, "figcaption", { textContent: file.name });
    this.#figures.set(part, figure);
    // A part from before a reload may have these already.
    if (part.heard !== undefined) this.#addHeard(part);
    if (part.refused) this.refuse(part);
  }

  showHeard(part, text) {
    if (part.heard !== undefined) return;
    part.heard = text;
    this.#addHeard(part);
  }

  #addHeard(part) {
    add(this.#figures.get(part), "p", { className: "heard", textContent: part.heard || NO_WORDS });
  }

  /** Takes one file out of the conversation. */
  refuse(part) {
    part.refused = true;
    add(this.#figures.get(part), "p", { className: "note", textContent: "The model does not see this file." });
  }
}

/** A live turn, whose words come as the server hears them. */
export class SpokenQuestion extends Message {
  #line = add(this.element, "p", { className: "pending", textContent: "…" });
  settled = false;

  constructor() {
    super("user");
  }

  addHeard(more) {
    this.parts = [{ text: ((this.parts[0]?.text ?? "") + more).trimStart() }];
    this.#line.textContent = `${this.parts[0].text} …`;
  }

  showHeard(text) {
    this.settled = true;
    this.parts = [{ text }];
    Object.assign(this.#line, { className: text ? "" : "pending", textContent: text || NO_WORDS });
  }

  showUnheard() {
    this.settled = true;
    if (!this.parts.length) this.#line.textContent = "(not written down)";
  }
}
