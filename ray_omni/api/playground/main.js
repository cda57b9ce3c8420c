// Connects the controls and keys to what they do.

import * as chat from "./chat.js";
import { draw, fitToModel, focusForm } from "./controls.js";
import { attach } from "./draft.js";
import * as live from "./live.js";
import { $, dismiss, notify } from "./page.js";
import * as recorder from "./recorder.js";
import { loadModel, model } from "./server.js";
import { silence, wake } from "./speaker.js";

function submit() {
  wake();
  if (recorder.state() !== "idle") recorder.finish(chat.send);
  else if (model.id) chat.send();
  else load();
}

function stop() {
  if (live.isOn()) live.interrupt();
  else chat.stop();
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
  recorder.start();
});
onSingleClick("discard", recorder.discard);
onSingleClick("live", () => {
  if (live.isOn()) return live.end();
  wake();
  chat.stop();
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

function load() {
  dismiss();
  loadModel().then(fitToModel, error => notify(error.message, { "Try again": load }));
}

load();
