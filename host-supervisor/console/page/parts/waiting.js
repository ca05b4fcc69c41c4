// The connections that wait for an answer.

import { sandboxPath, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clock } from "../lib/format.js";
import { button, code, muted, sandboxLink, toast } from "../lib/widgets.js";

/** @param {Waiting} waiting */
export function question({ sandbox, name, rule, expires_ms }) {
  /** @param {boolean} approve */
  async function answer(approve) {
    await send(`${sandboxPath(sandbox)}/answer`, { rule, approve });
    toast(`${approve ? "Approved" : "Rejected"} ${rule}`);
  }
  const text = [sandboxLink({ id: sandbox, name }), " asks to reach ", code(rule), " "];
  return h(
    "div",
    { key: `${sandbox} ${rule}`, class: "notice warn", role: "group", "aria-label": `Request for ${rule}` },
    h("span", {}, text, muted(`Waits until ${clock(expires_ms)}`)),
    h(
      "div",
      { class: "actions" },
      button("Reject", () => answer(false)),
      button("Approve", () => answer(true), { class: "primary" }),
    ),
  );
}

/** @param {Waiting[]} all */
export const layout = (all) => all.map(({ sandbox, rule }) => [sandbox, rule]);
