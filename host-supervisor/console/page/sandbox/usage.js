// Plots of what a sandbox has used.

import { get, sandboxPath } from "../lib/api.js";
import { h, svg } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { live } from "../lib/live.js";
import { empty, muted } from "../lib/widgets.js";

/**
 * @param {string} title
 * @param {Sample[]} samples
 * @param {(sample: Sample) => [used: number, limit: number]} read
 * @param {(amount: number) => string} show
 */
function plot(title, samples, read, show) {
  const times = samples.map(({ unix_ms }) => unix_ms);
  const values = samples.map((sample) => read(sample)[0]);
  const start = Math.min(...times);
  const end = Math.max(...times);
  const top = Math.max(1, ...samples.flatMap(read));
  const points = times.map(
    (time, at) => `${(100 * (time - start)) / (end - start || 1)},${100 - (100 * (values[at] ?? 0)) / top}`,
  );
  const summary = `${show(values.at(-1) ?? 0)}, at most ${show(Math.max(...values))}`;
  const picture = svg(
    "svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title}: ${summary}`,
    },
    svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
    svg("polygon", { points: `0,100 ${points.join(" ")} 100,100` }),
    svg("polyline", { points: points.join(" ") }),
  );
  return h(
    "figure",
    { class: "plot card" },
    h("figcaption", {}, h("span", { class: "name" }, title), muted(summary)),
    h(
      "div",
      { class: "amounts" },
      [top, top / 2, 0].map((amount) => muted(show(amount))),
    ),
    picture,
    h("div", { class: "times" }, muted(moment(start)), muted(moment(end))),
  );
}

/** @param {Sample[]} samples */
function render(samples) {
  if (samples.length < 2)
    return empty("No samples yet", "The plots begin once the sandbox has run for half a minute.");
  return h(
    "div",
    { class: "plots" },
    plot(
      "CPU",
      samples,
      (sample) => [sample.cpu_percent, 100],
      (percent) => `${Math.round(percent)}%`,
    ),
    plot("Memory", samples, (sample) => [sample.memory_used_bytes, sample.memory_total_bytes], bytes),
    plot("Disk", samples, (sample) => [sample.disk_used_bytes, sample.disk_total_bytes], bytes),
  );
}

/**
 * @param {Context} context
 * @param {string} id
 */
export const usageTab = ({ signal }, id) =>
  live(signal, () => get(`${sandboxPath(id)}/samples`), render).element;
