// The buttons and forms that change sandboxes.

import { get, nullIfGone, sandboxPath, send } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { nameOf, plural } from "../lib/format.js";
import { button, chips, toast } from "../lib/widgets.js";

/** @typedef {{id: string, name?: string}} Named */

/** @param {string} text */
const lines = (text) => text.split("\n").flatMap((line) => line.trim() || []);

/** @param {string} line */
function toLabel(line) {
  const [key = "", ...value] = line.split("=");
  return [key.trim(), value.join("=").trim()];
}

/** @param {Me} me */
export async function create(me) {
  /** @type {Template[]} */
  const templates = await get("/templates");
  const options = templates.map(({ name, created_ms }) =>
    h("option", { value: name, selected: name === "base" }, name, !created_ms && " (built on first use)"),
  );
  const rules = h("textarea", { name: "allow", rows: 2, placeholder: "api.example.com" });
  const body = [
    field("Template", h("select", { name: "template" }, options), "A template's first use can take minutes."),
    me.is_operator && field("Name", h("input", { name: "name", placeholder: "Optional" })),
    field(
      "Labels",
      h("textarea", { name: "labels", rows: 2, placeholder: "task=fix-tests" }),
      "One on each line.",
    ),
    field("Allowed hosts", rules, "One rule on each line. With none, it reaches nothing."),
    h("label", { class: "check" }, h("input", { type: "checkbox", name: "ask" }), "Ask me about other hosts"),
  ];
  ask({ title: "New sandbox", body, verb: "Create" }, async (read) => {
    const id = await send("/sandboxes", {
      template: read("template"),
      name: read("name"),
      labels: Object.fromEntries(lines(read("labels")).map(toLabel)),
      allow: lines(read("allow")),
      ask: Boolean(read("ask")),
    });
    toast(`Created ${read("name") || id}`);
    return sandboxPath(String(id));
  });
}

/** @param {Named} sandbox */
export function checkpoint(sandbox) {
  const body = field(
    "Name",
    h("input", { name: "name", placeholder: "Optional" }),
    "The sandbox goes on running.",
  );
  ask({ title: `Checkpoint ${nameOf(sandbox)}`, body, verb: "Checkpoint" }, async (read) => {
    const id = await send(`${sandboxPath(sandbox.id)}/checkpoint`, { name: read("name") });
    toast(`Saved checkpoint ${read("name") || id}`);
  });
}

/**
 * @param {Me} me
 * @param {"sandboxes" | "checkpoints"} kind
 * @param {Named} source
 */
export function fork(me, kind, source) {
  const count = h("input", { name: "count", type: "number", value: 1, min: 1, max: 256, required: true });
  const prefix = h("input", { name: "name", placeholder: "Optional" });
  const body = [
    field("Copies", count, "Each has the same memory, processes and files."),
    me.is_operator && field("Name prefix", prefix, "They are named PREFIX-1, PREFIX-2 and so on."),
  ];
  ask({ title: `Fork ${nameOf(source)}`, body, verb: "Fork" }, async (read) => {
    const form = { count: Number(read("count")), name: read("name") };
    /** @type {string[]} */
    const ids = await send(`/${kind}/${encodeURIComponent(source.id)}/fork`, form);
    toast(`Made ${plural(ids.length, "fork")}${ids.length < form.count ? ", for want of room" : ""}`);
  });
}

/**
 * @param {Named} sandbox
 * @param {Named} to
 */
export function rollBack(sandbox, to) {
  const body = h(
    "p",
    {},
    `It goes back to ${nameOf(to)}. All that it has done since its last checkpoint is lost.`,
  );
  ask({ title: `Roll back ${nameOf(sandbox)}?`, body, verb: "Roll back", isDangerous: true }, async () => {
    await send(`${sandboxPath(sandbox.id)}/rollback`, { checkpoint: to.id });
    toast(`Rolled ${nameOf(sandbox)} back to ${nameOf(to)}`);
  });
}

/**
 * @param {Named[]} sandboxes
 * @param {(id: string) => void} onRemoved
 */
export function remove(sandboxes, onRemoved) {
  const [first] = sandboxes;
  const isOne = first && sandboxes.length === 1;
  const what = isOne ? nameOf(first) : plural(sandboxes.length, "sandbox", "sandboxes");
  const body = [
    !isOne && h("p", {}, chips(sandboxes.map(nameOf))),
    h("p", {}, "Memory, files and automatic checkpoints are deleted. Other checkpoints and forks stay."),
  ];
  ask({ title: `Remove ${what}?`, body, verb: "Remove", isDangerous: true }, async () => {
    for (const { id } of sandboxes) {
      await send(sandboxPath(id), {}, "DELETE").catch(nullIfGone);
      onRemoved(id);
    }
    toast(`Removed ${what}`);
  });
}

/**
 * One button serves for both, so that it keeps the focus.
 * @param {SandboxRow & {is_held?: boolean}} sandbox
 */
export function pauseOrResume(sandbox) {
  const resumes = ["paused", "lost"].includes(sandbox.state) || sandbox.is_held;
  const label = sandbox.state === "lost" ? "Boot from disk" : resumes ? "Resume" : "Pause";
  return button(label, () => send(`${sandboxPath(sandbox.id)}/${resumes ? "resume" : "pause"}`), {
    key: "pause",
    class: "pause",
  });
}
