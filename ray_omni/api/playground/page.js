// What every module needs of the page.

export const $ = id => document.getElementById(id);

export function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

export function addButton(parent, textContent, onclick) {
  return add(parent, "button", { type: "button", textContent, onclick });
}

export const seconds = value => `${value.toFixed(2)} s`;

/** The page's clock, in seconds. */
export const now = () => performance.now() / 1000;

/** Asks for the controls to be drawn again. */
export function changed() {
  dispatchEvent(new Event("statechange"));
}

/** Tells a screen reader. The conversation itself is no live region, since it changes with every word. */
export function announce(text) {
  $("announcer").replaceChildren(text);
}

/** Shows a problem above the form, where it cannot scroll out of view. `remedies` maps labels to actions. */
export function notify(problem, remedies = {}) {
  $("notice").hidden = false;
  $("problem").replaceChildren(problem);
  $("remedies").replaceChildren();
  for (const [label, action] of Object.entries({ ...remedies, Dismiss: () => {} })) {
    addButton($("remedies"), label, () => {
      dismiss();
      action();
    });
  }
  changed();
}

export function dismiss() {
  $("notice").hidden = true;
  changed();
}
