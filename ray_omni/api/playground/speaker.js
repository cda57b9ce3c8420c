// Plays answers, one at a time.

import { $, changed, now } from "./page.js";
import { RATE } from "./pcm.js";

// After a gap, playback waits this long, so that the next chunk has time to arrive.
const LEAD_S = 0.08;

let context = null;
/** The sound of the latest answer, and that of an answer which is being played again. */
let latest = null, replaying = null;

/** Call this on a click or a key press: a browser allows sound only after one. */
export function wake() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

export const isPlaying = () => Boolean(latest?.playing || replaying?.playing);

export function silence() {
  latest?.stop();
  replaying?.stop();
}

/** The user's own clips and videos that are playing in the conversation. */
export const playingClips = () => [...$("log").querySelectorAll("audio, video")].filter(clip => !clip.paused);

export function pauseClips() {
  playingClips().forEach(clip => clip.pause());
}

/** The playback of a new answer. Whatever was playing stops. */
export function newPlayback() {
  silence();
  return (latest = new Playback());
}

/**
 * Plays an answer again. `first` is the playback that it had when it arrived.
 * A newer answer comes first: the replay waits for its sound, and stops if more of that arrives.
 */
export function replay(chunks, first) {
  first.stop();
  replaying?.stop();
  replaying = new Playback(latest?.playing ? latest.endsAt : 0);
  chunks.forEach(chunk => replaying.play(chunk));
}

/** Plays chunks back to back, as they arrive. Once stopped, it stays silent. */
class Playback {
  stopped = false;
  /** When the first sound leaves the loudspeaker, on the page's clock. */
  began = null;
  #sources = new Set();
  #spans = [];

  /** When its sound so far will have ended, on the audio context's clock. */
  endsAt;

  constructor(notBefore = 0) {
    this.endsAt = notBefore;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  get secondsPlayed() {
    return this.#spans.reduce((sum, [from, to]) => sum + Math.max(0, Math.min(to, context.currentTime) - from), 0);
  }

  play(samples) {
    if (this.stopped || !samples.length) return;
    if (this !== replaying) replaying?.stop();
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(new Float32Array(samples).map(sample => sample / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer }), time = context.currentTime;
    const start = this.endsAt > time ? this.endsAt : time + LEAD_S;
    source.onended = () => this.#sources.delete(source) && !this.playing && changed();
    source.connect(context.destination);
    source.start(start);
    this.began ??= now() + start - time + (context.outputLatency ?? 0);
    this.endsAt = start + buffer.duration;
    this.#spans.push([start, this.endsAt]);
    if (this.#sources.add(source).size === 1) changed();
  }

  stop() {
    this.stopped = true;
    this.#sources.forEach(source => source.stop());
    this.#sources.clear();
    changed();
  }
}
