// The connection of a live call, which is made again whenever it is lost.

import { LOST, connect } from "./live-socket.js";

const RETRY_MS = 1000;

export class LiveLine {
  /** Whether the server has greeted the current connection. */
  isOpen = false;
  #signal;
  #listener;
  #send = null;
  /** What the server last said about resuming the call. */
  #resume = null;

  /**
   * Until `signal` aborts, `listener` is told of each `event`, that the line was `lost`, that it has `failed` for good,
   * and that it has `opened`, with the ids of the items that the server still has.
   */
  constructor(signal, listener) {
    this.#signal = signal;
    this.#listener = listener;
  }

  send(type, fields) {
    if (this.isOpen) this.#send(type, fields);
  }

  /** Resolves once the server has greeted a new connection. */
  async open() {
    const attempt = new AbortController();
    const signal = AbortSignal.any([this.#signal, attempt.signal]);
    const greeting = Promise.withResolvers();
    greeting.promise.catch(() => {});
    const onEvent = event => {
      if (event.type === "session.created") greeting.resolve(event.resume);
      else if (this.isOpen) this.#pass(event);
      else if (event.type === "error") greeting.reject(Object.assign(new Error(event.error.message), event.error));
    };
    const onLost = () => {
      attempt.abort(LOST);
      greeting.reject(LOST);
      if (this.isOpen) this.#reconnect();
    };
    try {
      this.#send = await connect(signal, this.#resume?.token, onEvent, onLost);
      this.#resume = await greeting.promise;
    } catch (error) {
      attempt.abort(LOST);
      throw error;
    }
    this.isOpen = true;
    await this.#listener.opened(this.#resume.item_ids);
  }

  #pass(event) {
    // A server that is stopping says so before it closes the connection. The call goes on with another.
    if (event.error?.code !== "unavailable" || event.error.event_id !== undefined) this.#listener.event(event);
  }

  async #reconnect() {
    this.isOpen = false;
    this.#listener.lost();
    const deadline = performance.now() + 1000 * this.#resume.timeout_s;
    while (!this.#signal.aborted && performance.now() < deadline) {
      try {
        return await this.open();
      } catch (error) {
        // A server that has lost the call gets a new one, and the page tells it the conversation.
        if (error.code === "not_found") this.#resume = null;
        else await new Promise(resolve => setTimeout(resolve, RETRY_MS));
      }
    }
    this.#listener.failed(LOST.message);
  }
}
