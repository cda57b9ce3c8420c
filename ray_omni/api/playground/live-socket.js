// The WebSocket of /v1/realtime.

import { now } from "./page.js";
import { address, get } from "./server.js";

// A connection that dies without closing shows only in sound that no longer leaves.
const STALL_S = 10;

/**
 * Resolves to a function that sends an event. Until `signal` aborts, `onEvent` gets the server's events,
 * and `onLost` is called if the connection ends.
 */
export async function connect(signal, onEvent, onLost) {
  const socket = new WebSocket(address("realtime").href.replace(/^http/, "ws"));
  signal.addEventListener("abort", () => socket.close());
  socket.addEventListener("message", ({ data }) => onEvent(JSON.parse(data)), { signal });
  await new Promise(resolve => (socket.onopen = socket.onclose = resolve));
  signal.throwIfAborted();
  if (socket.readyState !== WebSocket.OPEN) {
    // A browser does not say why a WebSocket failed, but a plain request may.
    await get("models");
    throw new Error("The live connection was refused. The server may be stopping, or a proxy may block WebSockets.");
  }
  socket.addEventListener("close", onLost, { signal });
  let waiting = 0, movedAt = now();
  return (type, fields) => {
    if (signal.aborted || socket.readyState !== WebSocket.OPEN) return;
    if (!socket.bufferedAmount || socket.bufferedAmount < waiting) movedAt = now();
    if (now() - movedAt > STALL_S) return onLost();
    socket.send(JSON.stringify({ type, ...fields }));
    waiting = socket.bufferedAmount;
  };
}
