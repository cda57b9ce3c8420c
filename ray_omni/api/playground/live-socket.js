// The WebSocket of /v1/realtime.

import { address, get } from "./server.js";
import { watch } from "./watchdog.js";

/** The id of events that may be refused without harm, such as a cancel that crosses the answer's end. */
export const OPTIONAL = "optional";
/** The reason with which to abort a connection whose call is to be resumed. */
export const LOST = new Error("The connection to the server was lost. The conversation is kept.");
// The server forgets a call at once if it is closed with the first code, and keeps it after any other.
const HUNG_UP_CODE = 1000;
const LOST_CODE = 4000;

/**
 * Resolves to a function that sends an event. Until `signal` aborts, `onEvent` gets the server's events,
 * and `onLost` is called if the connection ends or goes silent. With a `token`, it resumes that call.
 */
export async function connect(signal, token, onEvent, onLost) {
  const query = token ? `resume=${token}` : "resumable=true";
  const socket = new WebSocket(address(`realtime?${query}`).href.replace(/^http/, "ws"));
  const send = (type, fields) => {
    if (!signal.aborted && socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...fields }));
  };
  // A page cannot send a ping, but this event changes nothing and is always answered.
  const ask = () => send("conversation.item.retrieve", { item_id: "none", event_id: OPTIONAL });
  const noteLife = watch(signal, ask, onLost);
  signal.addEventListener("abort", () => socket.close(signal.reason === LOST ? LOST_CODE : HUNG_UP_CODE));
  socket.addEventListener("message", noteLife, { signal });
  socket.addEventListener("message", ({ data }) => onEvent(JSON.parse(data)), { signal });
  await new Promise(resolve => (socket.onopen = socket.onclose = resolve));
  signal.throwIfAborted();
  if (socket.readyState !== WebSocket.OPEN) {
    // A browser does not say why a WebSocket failed, but a plain request may.
    await get("models");
    throw new Error("The live connection was refused. The server may be stopping, or a proxy may block WebSockets.");
  }
  socket.addEventListener("close", onLost, { signal });

  // The server cannot answer while a large picture is still on its way, so bytes that leave are a sign of life too.
  let waiting = 0;
  return (type, fields) => {
    if (socket.bufferedAmount && socket.bufferedAmount < waiting) noteLife();
    send(type, fields);
    waiting = socket.bufferedAmount;
  };
}
