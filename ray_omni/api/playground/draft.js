// The message that is being written. Its parts are `{ text }` and `{ kind, file }`.

import { kindOf } from "./file-kind.js";
import { store } from "./file-store.js";
import { $, add, addButton, changed, dismiss, notify } from "./page.js";
import { model } from "./server.js";

let attachments = [], attaching = Promise.resolve();

function show(next) {
  attachments = next;
  $("files").replaceChildren();
  for (const part of attachments) {
    const chip = addButton($("files"), "", () => show(attachments.filter(other => other !== part)));
    chip.title = chip.ariaLabel = `Remove ${part.file.name}`;
    add(chip, "span", { textContent: part.file.name });
  }
  changed();
}

async function toPart(file) {
  if (!file.size) throw new Error("It is empty.");
  const found = await kindOf(file).catch(() => Promise.reject(new Error("It cannot be read.")));
  // A model that cannot watch a video can still hear it.
  const kind = found === "video" && !model.inputs.includes(found) ? "audio" : found;
  if (model.inputs.includes(kind)) return { kind, file };
  const names = model.inputs.map(name => (name === "image" ? "images" : name));
  throw new Error(`This model takes only ${new Intl.ListFormat("en-GB").format(names)}.`);
}

export function attach(files) {
  dismiss();
  attaching = attaching.then(async () => {
    const problems = [];
    for (const file of files) {
      try {
        const part = await toPart(file);
        // The file is stored first, so that a reload cannot lose what is on screen.
        await store(file);
        show([...attachments, part]);
      } catch (error) {
        problems.push(`${file.name} was not attached. ${error.message}`);
      }
    }
    if (problems.length) notify(problems.join("\n"));
  });
}

/** The draft's parts, as they stand. */
export const peek = () => [...attachments, { text: $("text").value }];

/** Empties the draft, and returns its parts. */
export async function take() {
  await attaching;
  const text = $("text").value.trim(), parts = [...attachments, ...(text ? [{ text }] : [])];
  $("text").value = "";
  show([]);
  return parts;
}

/** Puts a message back, ahead of anything that was written since. */
export function restore(parts) {
  $("text").value = [...parts.map(part => part.text), $("text").value].filter(Boolean).join("\n");
  show([...parts.filter(part => part.file), ...attachments]);
}
