// A live call: the microphone, the connection and the session's settings.

import { connect } from "./live-socket.js";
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
  if (call.turns.isHearing) return "Hearing you";
  if (isPlaying()) return "Speaking";
  if (isAnswering()) return "Thinking…";
  return isMuted() ? "Muted" : "Listening";
}

export async function start() {
  if (call) return;
  const life = new AbortController(), { signal } = life, clock = new VoiceClock();
  const line = new AbortController();
  signal.addEventListener("abort", () => setTimeout(() => line.abort(), LINGER_MS));
  const own = (call = { life, turns: new LiveTurns((...event) => own.send?.(...event), clock) });
  const fail = problem => {
    if (signal.aborted) return;
    end();
    notify(problem, { "Go live again": start });
  };
  dismiss();
  try {
    const stream = await openMicrophone(signal);
    [own.track] = stream.getAudioTracks();
    own.track.onended = () => fail("The microphone stopped, so the call has ended.");
    const onLost = () => fail("The connection to the server was lost. The conversation is kept.");
    own.send = await connect(line.signal, event => own.turns.handle(event), onLost);
    signal.throwIfAborted();
    loadTurnDetection();
    configure();
    if (serves("chat/completions")) await own.turns.catchUp();
    signal.throwIfAborted();
    const unsent = [];
    await capture(stream, signal, frame => {
      clock.note(frame);
      if (unsent.push(frame.samples) < FRAMES_PER_EVENT) return;
      own.send("input_audio_buffer.append", { audio: toBase64(unsent.splice(0)) });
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
  call?.send?.("session.update", { session });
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
