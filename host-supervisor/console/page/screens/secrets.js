// Secrets, by name.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { live } from "../lib/live.js";
import { chips, code, empty, heading, muted, table } from "../lib/widgets.js";

/** @param {Secret} secret */
const sentTo = ({ hosts, service }) =>
  hosts.length ? chips(hosts) : (service ?? muted("Where a sandbox's rules name it"));

/**
 * @param {Context} context
 * @returns {View}
 */
export function secretsScreen({ me, signal }) {
  /** @param {Secret[]} secrets */
  function render(secrets) {
    const how = me.is_operator ? code("airlock secret set NAME --for SERVICE") : "the API's POST /secrets";
    if (!secrets.length) return empty("No secrets", "Add one with ", how, ".");
    return table(secrets, ({ owner, name }) => `${owner}/${name}`, [
      { title: "Name", cell: ({ name }) => h("span", { class: "name" }, name) },
      { title: "Owner", cell: secrets.some(({ owner }) => owner !== me.owner) && (({ owner }) => owner) },
      { title: "Sent to", cell: sentTo },
      { title: "Source", cell: ({ source }) => source, class: "minor" },
      { title: "Created", cell: ({ created_ms }) => moment(created_ms), class: "minor" },
    ]);
  }
  const about = h(
    "p",
    { class: "muted" },
    "The gateway adds these to requests. No sandbox or page gets their values.",
  );
  return {
    title: "Secrets",
    content: [heading("Secrets"), about, live(signal, () => get("/secrets"), render).element],
  };
}
