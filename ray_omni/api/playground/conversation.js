// The messages on screen, which are also what the model is told. Typed and live turns share them.

import { $, add, changed } from "./page.js";

export const messages = new Set();

export class Message {
  /** Each is `{ text }` or `{ kind, file }`. */
  parts = [];
  #urls = [];

  constructor(role) {
    this.role = role;
    this.element = add($("log"), "article", { className: role, ariaLabel: role === "user" ? "You" : "Answer" });
    messages.add(this);
  }

  /** An address for `blob`, which lasts as long as the message. */
  urlOf(blob) {
    this.#urls.push(URL.createObjectURL(blob));
    return this.#urls.at(-1);
  }

  get forgotten() {
    return this.element.classList.contains("forgotten");
  }

  /** Leaves the conversation, and says so on screen. */
  forget() {
    if (this.forgotten) return;
    this.element.classList.add("forgotten");
    add(this.element, "p", { className: "note", textContent: "The model no longer sees this." });
    changed();
  }

  remove() {
    messages.delete(this);
    this.#urls.forEach(url => URL.revokeObjectURL(url));
    this.element.remove();
    changed();
  }
}

/**
 * What the model is told, after any `known` messages that it has already.
 * Neighbours of one role are joined, since strict chat templates want roles to alternate.
 */
export function turns(known = []) {
  const joined = [];
  for (const message of messages) {
    const parts = message.parts.filter(part => !part.refused && (part.file || part.text));
    if (message.forgotten || known.includes(message) || !parts.length) continue;
    if (joined.at(-1)?.role === message.role) {
      joined.at(-1).parts.push({ text: "\n" }, ...parts);
      joined.at(-1).messages.push(message);
    } else if (joined.length || known.length || message.role === "user") {
      joined.push({ role: message.role, parts, messages: [message] });
    }
  }
  return joined;
}

/** Forgets the older half of the questions, and their answers. */
export function forgetOlderHalf() {
  const kept = [...messages].filter(message => !message.forgotten);
  const questions = kept.filter(message => message.role === "user");
  const first = questions[Math.ceil(questions.length / 2)];
  kept.slice(0, first ? kept.indexOf(first) : undefined).forEach(message => message.forget());
}

export function clear() {
  messages.forEach(message => message.remove());
}
