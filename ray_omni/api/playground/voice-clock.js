// Finds the moment at which the user's voice stopped, from the sound that was sent.

import { RATE } from "./pcm.js";

const KEPT_FRAMES = 1500;
// A turn ends in at least this many frames without speech.
const QUIET_FRAMES = 8;

export class VoiceClock {
  #frames = [];
  #sentMs = 0;

  /** Each connection counts its sound from zero. */
  restart() {
    this.#frames = [];
    this.#sentMs = 0;
  }

  note({ samples, level, time }) {
    this.#sentMs += (1000 * samples.length) / RATE;
    if (this.#frames.push({ ms: this.#sentMs, level, time }) > KEPT_FRAMES) this.#frames.shift();
  }

  /**
   * The page's time of the last loud frame in a turn, or null if none stands out from the noise.
   * The server's `endMs` includes the silence that it waited through, whose length can vary.
   */
  voiceEnd(startMs, endMs) {
    const frames = this.#frames.filter(({ ms }) => ms > startMs && ms <= endMs);
    const levels = frames.map(({ level }) => level);
    const noise = levels.slice(-QUIET_FRAMES).sort((a, b) => a - b)[QUIET_FRAMES / 2];
    const loud = Math.max(3 * noise, 0.05 * Math.max(...levels));
    return frames.findLast(({ level }) => level > loud)?.time ?? null;
  }
}
