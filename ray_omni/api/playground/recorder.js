// Records a clip into the draft.

import { attach } from "./draft.js";
import { openMicrophone } from "./microphone.js";
import { $, changed, dismiss, notify, now } from "./page.js";

/** It exists from the click on, so that a second click cannot open a second microphone. */
let recording = null;

/** "idle", "opening" or "recording". */
export const state = () => (!recording ? "idle" : recording.recorder ? "recording" : "opening");

export async function start() {
  if (recording) return;
  const own = (recording = { life: new AbortController() }), { signal } = own.life;
  dismiss();
  try {
    const recorder = new MediaRecorder(await openMicrophone(signal)), began = now();
    recorder.ondataavailable = ({ data }) => signal.aborted || keep(own, data);
    recorder.start();
    own.recorder = recorder;
    const tick = () => ($("elapsed").textContent = new Date(1000 * (now() - began)).toISOString().slice(14, 19));
    const ticking = setInterval(tick, 250);
    signal.addEventListener("abort", () => clearInterval(ticking));
    tick();
    changed();
  } catch (error) {
    if (signal.aborted) return;
    discard();
    notify(error.message);
  }
}

function keep({ onKept }, data) {
  discard();
  if (!data.size) return notify("The recording was too short to hold any sound.");
  attach([new File([data], "Recording", { type: data.type })]);
  if (onKept) onKept();
  else notify("The microphone stopped. What it recorded is attached.");
}

/** Ends the recording, and calls `onKept` once it is in the draft. */
export function finish(onKept) {
  if (state() !== "recording") return;
  recording.onKept = onKept;
  recording.recorder.stop();
}

export function discard() {
  recording?.life.abort();
  recording = null;
  changed();
}
