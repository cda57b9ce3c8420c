// Draws where an answer's time went. Bars are the server's account of each stage, and ticks are what this page saw.

import { add, seconds } from "./page.js";

/** On a phone it starts folded, since it would push its answer out of view. */
export function addTimeline(parent) {
  const details = add(parent, "details", { open: !matchMedia("(max-width: 520px)").matches });
  add(details, "summary", { textContent: "Timeline" });
  return add(details, "div", { className: "timeline" });
}

function stageRows(stages, delayOnly) {
  const rows = [];
  for (const [name, { start_s, first_output_s, end_s, busy_s }] of Object.entries(stages)) {
    const start = start_s ?? first_output_s ?? end_s, first = first_output_s ?? end_s, end = end_s ?? first;
    if (start == null) continue;
    const last = delayOnly ? first : end, busy = delayOnly || busy_s == null ? "" : `, busy ${seconds(busy_s)}`;
    rows.push({
      name,
      spans: [["wait", start, first ?? start], ["work", first ?? start, end ?? start]],
      label: last == null ? `from ${seconds(start)}` : `${start.toFixed(2)} to ${seconds(last)}${busy}`,
      reach: last ?? start,
      help: "The bar is pale from the stage's start to its first output.",
    });
  }
  return rows;
}

/**
 * `ticks` maps a row's name to its moments. With `delayOnly`, the picture ends once every row has had its first
 * output, since a long answer would leave no room for the delay before it.
 */
export function drawTimeline(element, ticks, { stages = {}, turn_end_s: turnEnd } = {}, delayOnly = false) {
  const rows = stageRows(stages, delayOnly);
  if (turnEnd != null) {
    const help = "The wait to be sure that the turn is over. The stages work during it.";
    const spans = [["silence", 0, turnEnd]], label = `0.00 to ${seconds(turnEnd)}`;
    rows.unshift({ name: "silence", spans, label, reach: turnEnd, help });
  }
  for (const [name, times] of Object.entries(ticks)) {
    if (!times.length) continue;
    const spans = times.map(time => ["tick", time, time]), reach = times.at(delayOnly ? 0 : -1);
    rows.push({ name, spans, label: `from ${seconds(times[0])}`, reach, help: "Measured in this page." });
  }
  const from = Math.min(0, ...rows.map(({ spans }) => spans[0][1]));
  const length = (Math.max(0.01, ...rows.map(({ reach }) => reach)) - from) * (delayOnly ? 1.08 : 1.01);
  element.replaceChildren();
  for (const { name, spans, label, help } of rows) {
    add(element, "span", { textContent: name });
    const track = add(element, "div", { className: "track", title: help, ariaHidden: "true" });
    let drawn = null;
    for (const [className, start, end] of spans) {
      const left = Math.round((1000 * (start - from)) / length) / 10;
      if (left > 100 || (className === "tick" && left === drawn)) continue;
      const width = (100 * (end - start)) / length;
      Object.assign(add(track, "i", { className }).style, { left: `${left}%`, width: `${width}%` });
      drawn = left;
    }
    add(element, "span", { className: "span", textContent: label });
  }
}
