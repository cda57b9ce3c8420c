// The service's HTTP routes, and what it says of its model.

import { changed } from "./page.js";
import { watch } from "./watchdog.js";

/** A failure in words for the user. `code` and `param` are the server's, if it gave them. */
export class Failure extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

const unreachable = () => new Failure({ message: "The server cannot be reached. Check that it is running." });
const lost = () => new Failure({ message: "The connection to the server was lost." });

export const model = { id: "", inputs: [], routes: [], voices: [], max_model_len: null, judgesTurns: false };

export const serves = route => model.routes.includes(`/v1/${route}`);

export function address(route) {
  // A page opened as user:key@host may not fetch a URL that still has those.
  return Object.assign(new URL(`../v1/${route}`, import.meta.url), { username: "", password: "" });
}

async function request(route, options) {
  const response = await fetch(address(route), options).catch(() => Promise.reject(unreachable()));
  if (response.ok) return response;
  if (response.status === 401) throw new Failure({ message: "The API key was refused. Reload the page to enter it." });
  // A proxy's refusal is not JSON.
  const { error } = await response.json().catch(() => ({}));
  const code = response.status === 413 ? "request_too_large" : undefined;
  throw new Failure(error?.message ? error : { message: `The server answered with status ${response.status}.`, code });
}

const json = response => response.json().catch(() => Promise.reject(lost()));

export const get = async route => json(await request(route));

export async function loadModel() {
  const [{ data }, { voices }] = await Promise.all([get("models"), get("audio/voices")]);
  Object.assign(model, data[0], { voices });
}

/** Finds out whether the server can tell that a speaker has finished. Its model for that loads in the background. */
export async function loadTurnDetection() {
  const status = await get("status").catch(() => null);
  model.judgesTurns = Boolean(status?.turn_detection.is_loaded);
  changed();
}

/**
 * Runs `work`, and fails it if the server stops answering meanwhile. An answer may be silent for long, so other requests
 * find that out. `work` gets a signal, which also follows `signal`.
 */
export async function watched(signal, work) {
  const watching = new AbortController(), death = new AbortController();
  const ask = () => fetch(address("models"), { signal: watching.signal }).then(noteLife, () => {});
  const noteLife = watch(watching.signal, ask, () => death.abort());
  try {
    return await work(AbortSignal.any([signal, death.signal]));
  } catch (error) {
    throw death.signal.aborted ? lost() : error;
  } finally {
    watching.abort();
  }
}

/** Resolves to `{ text, timings }`. */
export async function transcribe(file, signal) {
  const body = new FormData();
  body.append("file", file);
  body.append("return_timings", "true");
  return json(await request("audio/transcriptions", { method: "POST", body, signal }));
}

/** The server-sent events of a request. The caller stops at the last one, so an end before that is a failure. */
export async function* events(route, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await request(route, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw lost();
    const lines = (pending + value).split("\n\n");
    pending = lines.pop();
    for (const line of lines) {
      signal.throwIfAborted();
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Failure(event.error);
      yield event;
    }
  }
}
