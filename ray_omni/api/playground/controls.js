// Draws the controls from the page's state, and keeps the keyboard's focus on one that exists.

import * as chat from "./chat.js";
import * as live from "./live.js";
import { $ } from "./page.js";
import * as recorder from "./recorder.js";
import { model, serves } from "./server.js";
import { isPlaying, playingClips } from "./speaker.js";

let focused = null;
addEventListener("focusin", event => (focused = event.target));

const isUsable = element => element.checkVisibility() && !element.disabled;

/** Focuses the control that the user is most likely to want next. */
export function focusForm() {
  // On a phone, focus in the box would bring up the keyboard.
  const box = matchMedia("(pointer: coarse)").matches ? "send" : "text";
  const wanted = live.isOn() ? ["mute"] : recorder.state() === "idle" ? [box, "send"] : ["record"];
  wanted.map($).find(isUsable)?.focus();
}

export function draw() {
  const isLive = live.isOn(), isRecording = recorder.state() !== "idle", isIdle = !isLive && !isRecording;
  const hears = model.inputs.includes("audio");
  const shown = {
    text: !isLive && (!model.id || model.inputs.includes("text")),
    files: !isLive,
    call: isLive,
    "turn-choice": model.judgesTurns,
    live: !isRecording && hears && serves("realtime"),
    mute: isLive,
    record: !isLive && hears,
    discard: isRecording,
    elapsed: recorder.state() === "recording",
    attach: isIdle && model.inputs.some(kind => kind !== "text"),
    send: isIdle,
    speaking: serves("chat/completions") && model.voices.length > 0,
    voice: model.voices.length > 0,
  };
  for (const [id, isShown] of Object.entries(shown)) $(id).hidden = !isShown;
  const label = (id, text) => $(id).textContent === text || ($(id).textContent = text);
  label("live", isLive ? "End call" : "Go live");
  label("record", { idle: "Record", opening: "Starting…", recording: "Finish and send" }[recorder.state()]);
  label("phase", live.phase());
  label("hint", hint());
  $("live").classList.toggle("on", isLive);
  $("record").classList.toggle("on", isRecording);
  $("mute").ariaPressed = live.isMuted();
  $("stop").disabled = !(chat.isAnswering() || live.isAnswering() || isPlaying() || playingClips().length);
  if (focused && !isUsable(focused) && [focused, document.body].includes(document.activeElement)) focusForm();
}

function hint() {
  const chats = serves("chat/completions");
  if (live.isOn()) return chats ? "Start talking.\nSpeak over an answer to interrupt it." : "Start talking.";
  if (!chats && serves("audio/speech")) return "Type a text to hear it read aloud.";
  if (!chats) return model.id ? "Record, attach or go live to see speech written down." : "";
  if (!model.inputs.includes("audio")) return "Type a question.";
  return "Type, record or attach a question.\nOr go live, and just talk.";
}

/** Sets what depends only on the model. */
export function fitToModel() {
  $("model").textContent = $("model").title = model.id;
  // Sound often comes in a container that the browser takes for video.
  const kinds = model.inputs.flatMap(kind => ({ text: [], audio: ["audio", "video"] })[kind] ?? kind);
  $("picker").accept = [...new Set(kinds)].map(kind => `${kind}/*`).join();
  $("speak").checked = model.voices.length > 0;
  $("voice").replaceChildren(...model.voices.map(voice => new Option(voice)));
  if (!serves("chat/completions")) $("text").placeholder = "A text to read aloud";
  draw();
}
