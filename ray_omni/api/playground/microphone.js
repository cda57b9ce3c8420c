// Opens the microphone, and streams it.

import { now } from "./page.js";
import { RATE } from "./pcm.js";

const REASONS = {
  NotAllowedError: "The microphone is blocked. Allow it in this site's settings, and try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone is in use by another program, or has failed.",
};

/** The microphone, which is on until `signal` aborts. That may happen while the browser is still asking for it. */
export async function openMicrophone(signal) {
  if (!navigator.mediaDevices) throw new Error("A browser only allows the microphone on localhost or over HTTPS.");
  const audio = { channelCount: 1, echoCancellation: true, noiseSuppression: true };
  const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch(error => {
    throw new Error(REASONS[error.name] ?? `The microphone could not be opened: ${error.message}`);
  });
  const close = () => stream.getTracks().forEach(track => track.stop());
  if (signal.aborted) close();
  signal.addEventListener("abort", close);
  signal.throwIfAborted();
  return stream;
}

/** Calls `onFrame` with each frame's `samples`, its `level` and the `time` of its end, until `signal` aborts. */
export async function capture(stream, signal, onFrame) {
  // At the device's own rate, since Firefox connects a microphone to no other.
  const context = new AudioContext();
  signal.addEventListener("abort", () => context.close());
  await context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
  signal.throwIfAborted();
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const worklet = new AudioWorkletNode(context, "capture", { ...mono, processorOptions: { rate: RATE } });
  const latency = stream.getAudioTracks()[0].getSettings().latency ?? 0;
  worklet.port.onmessage = ({ data: { samples, level, time } }) => {
    if (!signal.aborted) onFrame({ samples, level, time: now() - (context.currentTime - time) - latency });
  };
  context.createMediaStreamSource(stream).connect(worklet);
  context.resume();
}
