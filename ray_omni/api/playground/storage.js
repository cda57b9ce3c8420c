// Keeps the chat and the draft through a reload. Texts are in the tab's own storage, and go when the tab is closed.
// Files are too large for that, so they are in a database, from which New chat or a later visit removes them.

import { Answer } from "./answer.js";
import { messages } from "./conversation.js";
import * as draft from "./draft.js";
import { changed } from "./page.js";
import { Question } from "./question.js";

const NAME = "ray-omni-playground";
/** A file of a tab that was closed is removed once it is this old. */
const KEPT_MS = 24 * 3600 * 1000;

/** The key of each file that this tab has stored. A key begins with the time, so the oldest sort first. */
const keys = new Map();
let database = null;

const result = request =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject }));
const files = () => database?.transaction("files", "readwrite").objectStore("files");

async function openDatabase() {
  const opening = indexedDB.open(NAME);
  opening.onupgradeneeded = () => opening.result.createObjectStore("files");
  database = await result(opening);
}

function toRecord({ text, kind, file, heard, isTranscribed, refused }) {
  if (!file) return { text };
  if (!keys.has(file)) {
    keys.set(file, [Date.now(), Math.random()]);
    files()?.put(file, keys.get(file));
  }
  return { kind, key: keys.get(file), name: file.name, heard, isTranscribed, refused };
}

async function fromRecord({ key, name, ...part }) {
  if (!key) return part;
  const file = database && (await result(files().get(key)).catch(() => null));
  if (!file) return { text: part.heard ?? `[${name}]` };
  keys.set(file, key);
  return { ...part, file };
}

function save() {
  const shown = [...messages].filter(message => message.text || message.parts.length);
  const state = {
    draft: draft.peek().map(toRecord),
    messages: shown.map(({ role, text, parts, forgotten }) => ({ role, text, forgotten, parts: parts.map(toRecord) })),
  };
  const inUse = new Set([...draft.peek(), ...shown.flatMap(message => message.parts)].map(part => part.file));
  for (const [file, key] of keys) {
    if (inUse.has(file)) continue;
    files()?.delete(key);
    keys.delete(file);
  }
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
  await openDatabase().catch(() => {});
  await load().catch(() => {});
  files()?.delete(IDBKeyRange.upperBound([Date.now() - KEPT_MS]));
  for (const type of ["statechange", "input", "pagehide"]) addEventListener(type, save);
  changed();
}
