// Keeps the chat and the draft through a reload. Texts are in the tab's own storage, and go when the tab is closed.
// Files are too large for that, so they are in a database, from which New chat or a later visit removes them.

import { Answer } from "./answer.js";
import { messages } from "./conversation.js";
import * as draft from "./draft.js";
import * as fileStore from "./file-store.js";
import { changed } from "./page.js";
import { Question } from "./question.js";

const NAME = "ray-omni-playground";

function toRecord({ text, kind, file, heard, isTranscribed, refused }) {
  if (!file) return { text };
  return { kind, key: fileStore.keyOf(file), name: file.name, heard, isTranscribed, refused };
}

async function fromRecord({ key, name, ...part }) {
  if (name === undefined) return part;
  const file = key && (await fileStore.retrieve(key));
  return file ? { ...part, file } : { text: part.heard ?? `[${name}]` };
}

function removeUnusedFiles() {
  const parts = [...draft.peek(), ...[...messages].flatMap(message => message.parts)];
  fileStore.keepOnly(new Set(parts.map(part => part.file)));
}

function save() {
  const shown = [...messages].filter(message => message.text || message.parts.length);
  const state = {
    draft: draft.peek().map(toRecord),
    messages: shown.map(({ role, text, parts, forgotten }) => ({ role, text, forgotten, parts: parts.map(toRecord) })),
  };
  // A file on its way between the draft and the chat is in neither for a moment, so this waits for it to arrive.
  setTimeout(removeUnusedFiles);
  try {
    sessionStorage.setItem(NAME, JSON.stringify(state));
  } catch {
    // The storage is full or forbidden. The page works without it.
  }
}

function show({ role, text, forgotten }, parts) {
  const message = role === "user" ? new Question(parts) : new Answer(null);
  if (role !== "user") message.restore(text, parts[0]?.text ?? "");
  if (forgotten) message.forget();
}

async function load() {
  const state = JSON.parse(sessionStorage.getItem(NAME)) ?? { draft: [], messages: [] };
  const loadAll = records => Promise.all(records.map(fromRecord));
  const [written, ...said] = await Promise.all([state.draft, ...state.messages.map(own => own.parts)].map(loadAll));
  state.messages.forEach((message, index) => show(message, said[index]));
  draft.restore(written);
}

/** Brings back what the tab had, and keeps it from then on. */
export async function restore() {
  await load().catch(() => {});
  fileStore.removeOld();
  for (const type of ["statechange", "input", "pagehide"]) addEventListener(type, save);
  changed();
}
