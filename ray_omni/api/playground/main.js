// Connects the controls and keys to what they do.

import * as chat from "./chat.js";
import { draw, fitToModel, focusForm } from "./controls.js";
import { attach } from "./draft.js";
import * as live from "./live.js";
import { $, dismiss, notify } from "./page.js";
import * as recorder from "./recorder.js";
import { loadModel, model } from "./server.js";
import { pauseClips, silence, wake } from "./speaker.js";
import * as storage from "./storage.js";

function submit() {
  wake();
  if (recorder.state() !== "idle") recorder.finish(sendRecording);
  else if (model.id) chat.send();
  else load();
}

/** The focus leaves the button, where a space would open the microphone again. */
function sendRecording() {
  focusForm();
  chat.send();
}

function endCall() {
  live.end();
  focusForm();
}

function stop() {
  if (live.isOn()) live.interrupt();
  else chat.stop();
  pauseClips();
}

/** The first click changes what lies under the pointer, so the second of a double click is ignored. */
function onSingleClick(id, action) {
  $(id).onclick = event => event.detail > 1 || action();
}

$("form").onsubmit = event => {
  event.preventDefault();
  submit();
};
$("text").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
};
onSingleClick("record", () => {
  if (recorder.state() !== "idle") return submit();
  chat.stop();
  pauseClips();
  recorder.start();
});
onSingleClick("discard", recorder.discard);
onSingleClick("live", () => {
  if (live.isOn()) return endCall();
  wake();
  chat.stop();
  pauseClips();
  live.start();
});
onSingleClick("attach", () => $("picker").click());
$("mute").onclick = live.toggleMute;
$("stop").onclick = () => {
  stop();
  focusForm();
};
$("reset").onclick = () => {
  recorder.discard();
  live.end();
  chat.startAgain();
  focusForm();
};
$("speak").onchange = () => {
  if (!$("speak").checked) silence();
  live.configure();
};
$("voice").onchange = $("turns").onchange = live.configure;
$("picker").onchange = () => {
  attach([...$("picker").files]);
  $("picker").value = "";
};

for (const type of ["drop", "paste"]) {
  addEventListener(type, event => {
    const { files, types } = event.dataTransfer ?? event.clipboardData;
    // Text copied from an office program comes with a picture of itself.
    if (!files.length || (type === "paste" && types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    if (!live.isOn()) attach([...files]);
  });
}
addEventListener("dragover", event => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("keydown", event => {
  if (event.key !== "Escape" || event.isComposing) return;
  if (recorder.state() === "idle") stop();
  else recorder.discard();
});
addEventListener("statechange", draw);
// These events do not bubble, so they are caught on their way down.
for (const type of ["play", "pause"]) addEventListener(type, draw, true);
// While a button inside a player has the focus, the browser keeps Esc from the page. So the player itself takes it.
for (const type of ["play", "seeked", "volumechange"]) addEventListener(type, event => event.target.focus(), true);

function load() {
  dismiss();
  loadModel().then(fitToModel, error => notify(error.message, { "Try again": load }));
}

load();
storage.restore();
