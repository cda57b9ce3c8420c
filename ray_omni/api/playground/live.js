// A live call: the microphone, the connection and the session's settings.

import { LiveLine } from "./live-line.js";
import { LiveTurns } from "./live-turns.js";
import { capture, openMicrophone } from "./microphone.js";
import { $, announce, changed, dismiss, notify } from "./page.js";
import { toBase64 } from "./pcm.js";
import { loadTurnDetection, serves } from "./server.js";
import { isPlaying } from "./speaker.js";
import { VoiceClock } from "./voice-clock.js";

// Each event costs the server CPU time, and its voice detector looks only every 32 ms.
const FRAMES_PER_EVENT = 2;
// The connection outlasts the call by this long, so that the server can say which words of the last answer were played.
const LINGER_MS = 2000;

/** It exists from the click on, so that a second click cannot start a second call. */
let call = null;

export const isOn = () => call !== null;
export const isMuted = () => call?.track?.enabled === false;
export const isAnswering = () => Boolean(call?.turns.isAnswering);

export function phase() {
  if (!call?.isReady) return "Connecting…";
  if (!call.line.isOpen) return "Reconnecting…";
  if (call.turns.isHearing) return "Hearing you";
  if (isPlaying()) return "Speaking";
  if (isAnswering()) return "Thinking…";
  return isMuted() ? "Muted" : "Listening";
}

export async function start() {
  if (call) return;
  const life = new AbortController();
  const { signal } = life;
  const clock = new VoiceClock();
  const connection = new AbortController();
  signal.addEventListener("abort", () => setTimeout(() => connection.abort(), own.line.isOpen ? LINGER_MS : 0));
  const own = { life, turns: new LiveTurns((...event) => own.line.send(...event), clock) };
  call = own;
  const fail = problem => {
    if (signal.aborted) return;
    end();
    notify(problem, { "Go live again": start });
  };
  own.line = new LiveLine(connection.signal, {
    event: event => own.turns.handle(event),
    lost: () => (signal.aborted ? connection.abort() : own.turns.suspend()),
    failed: fail,
    async opened(itemIds) {
      if (signal.aborted) return;
      clock.restart();
      configure();
      if (serves("chat/completions")) await own.turns.catchUp(itemIds);
      changed();
    },
  });
  dismiss();
  try {
    const stream = await openMicrophone(signal);
    [own.track] = stream.getAudioTracks();
    own.track.onended = () => fail("The microphone stopped, so the call has ended.");
    await own.line.open();
    signal.throwIfAborted();
    loadTurnDetection();
    const unsent = [];
    await capture(stream, signal, frame => {
      clock.note(frame);
      if (unsent.push(frame.samples) < FRAMES_PER_EVENT) return;
      own.line.send("input_audio_buffer.append", { audio: toBase64(unsent.splice(0)) });
      // In steps, so that a quiet room causes no painting.
      $("level").style.setProperty("--level", Math.min(8, Math.floor(16 * Math.sqrt(frame.level))) / 8);
    });
    own.isReady = true;
    announce("Live. Start talking.");
    changed();
  } catch (error) {
    fail(error.message);
  }
}

/** Sends the page's settings, which hold from the next turn. */
export function configure() {
  const [type, eagerness] = $("turns").value.split(" ");
  const input = { transcription: {}, turn_detection: { type, eagerness } };
  const output = { voice: $("voice").value || undefined };
  const output_modalities = [$("speak").checked ? "audio" : "text"];
  const session = serves("chat/completions")
    ? { type: "realtime", output_modalities, audio: { input, output }, return_timings: true }
    : { type: "transcription", audio: { input } };
  call?.line.send("session.update", { session });
}

/** A muted microphone sends silence, so a turn that has begun still ends. */
export function toggleMute() {
  if (call?.track) call.track.enabled = !call.track.enabled;
  changed();
}

export function interrupt() {
  call?.turns.interrupt();
}

export function end() {
  const ended = call;
  call = null;
  ended?.life.abort();
  ended?.turns.close();
  changed();
}
