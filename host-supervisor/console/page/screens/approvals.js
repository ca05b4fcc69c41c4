// All that waits for an answer, in every sandbox.

import { get } from "../lib/api.js";
import { live } from "../lib/live.js";
import { code, empty, heading } from "../lib/widgets.js";
import { layout, question } from "../parts/waiting.js";

/**
 * @param {Context} context
 * @returns {View}
 */
export function approvalsScreen({ me, signal }) {
  const nothing = () =>
    empty(
      "Nothing is waiting",
      "A sandbox that was created with “Ask me about other hosts”",
      me.is_operator && [", or with ", code("--ask"), ","],
      " waits here before it reaches a new host.",
    );
  /** @param {Waiting[]} all */
  const render = (all) => (all.length ? all.map(question) : nothing());
  return {
    title: "Approvals",
    content: [heading("Approvals"), live(signal, () => get("/waiting"), render, { layout }).element],
  };
}
