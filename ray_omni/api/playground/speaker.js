// Plays answers, one at a time.

import { changed, now } from "./page.js";
import { RATE } from "./pcm.js";

// After a gap, playback waits this long, so that the next chunk has time to arrive.
const LEAD_S = 0.08;

let context = null, latest = null;

/** Call this on a click or a key press: a browser allows sound only after one. */
export function wake() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

export const isPlaying = () => Boolean(latest?.playing);

export function silence() {
  latest?.stop();
}

/** Plays chunks back to back, as they arrive. Once stopped, it stays silent. */
export class Playback {
  stopped = false;
  /** When the first sound leaves the loudspeaker, on the page's clock. */
  began = null;
  #sources = new Set();
  #spans = [];

  constructor() {
    silence();
    latest = this;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  get secondsPlayed() {
    return this.#spans.reduce((sum, [from, to]) => sum + Math.max(0, Math.min(to, context.currentTime) - from), 0);
  }

  play(samples) {
    if (this.stopped || !samples.length) return;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(new Float32Array(samples).map(sample => sample / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer }), time = context.currentTime;
    const until = this.#spans.at(-1)?.[1] ?? 0, start = until > time ? until : time + LEAD_S;
    source.onended = () => this.#sources.delete(source) && !this.playing && changed();
    source.connect(context.destination);
    source.start(start);
    this.began ??= now() + start - time + (context.outputLatency ?? 0);
    this.#spans.push([start, start + buffer.duration]);
    if (this.#sources.add(source).size === 1) changed();
  }

  stop() {
    this.stopped = true;
    this.#sources.forEach(source => source.stop());
    this.#sources.clear();
    changed();
  }
}
