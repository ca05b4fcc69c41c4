// A sandbox's rules, the ones that its log suggests, and the log.

import { get, sandboxPath, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { live } from "../lib/live.js";
import { badge, button, chips, code, empty, muted, table, toast } from "../lib/widgets.js";

/** @param {EgressEntry} entry */
const target = ({ method, host, port, path }) =>
  code(`${method} ${host}${port ? `:${port}` : ""}${path}`.trim());

/** @param {EgressEntry} entry */
function detail({ status, reason, rule, secrets, sent_bytes, received_bytes }) {
  const traffic = sent_bytes !== null && `sent ${bytes(sent_bytes)}, got ${bytes(received_bytes ?? 0)}`;
  const sent = secrets.length > 0 && `with ${secrets.join(", ")}`;
  return muted([status, reason || (rule && `by ${rule}`), sent, traffic].filter(Boolean).join(" · "));
}

/** @param {Egress} egress */
function showRules({ allow, deny, secrets, ask }) {
  /** @type {[string, string[]][]} */
  const lists = [
    ["Allowed", allow],
    ["Denied", deny],
    ["Secrets", secrets],
  ];
  return h(
    "section",
    { class: "card" },
    h("h2", {}, "Rules"),
    lists.map(([title, rules]) => rules.length > 0 && h("p", {}, `${title}: `, chips(rules))),
    h(
      "p",
      { class: "muted" },
      ask ? "Any other connection waits for your answer." : "Any other connection is refused.",
    ),
  );
}

/**
 * @param {string} id
 * @param {Egress} egress
 */
function showSuggested(id, { suggested, allow }) {
  /** @param {string} rule */
  function show(rule) {
    const add = () => send(`${sandboxPath(id)}/allow`, { rule }).then(() => toast(`Allowed ${rule}`));
    const action = allow.includes(rule) ? badge("allowed") : button("Allow", add);
    return h("div", { key: rule, class: "toolbar", role: "group", "aria-label": rule }, code(rule), action);
  }
  const about = suggested.length
    ? "The narrowest rules that allow all that it tried."
    : "None until it tries a host.";
  return h(
    "section",
    { class: "card" },
    h("h2", {}, "Suggested rules"),
    h("p", { class: "muted" }, about),
    suggested.map(show),
  );
}

/** @param {Egress} egress */
function showLog({ entries, total }) {
  if (!total)
    return empty("No connections yet", "Each lookup, connection and inspected request appears here.");
  return [
    table(entries, ({ unix_ms, kind }) => `${unix_ms} ${kind}`, [
      { title: "Time", cell: ({ unix_ms }) => moment(unix_ms), class: "tight minor" },
      { title: "Verdict", cell: ({ verdict }) => verdict && badge(verdict), class: "tight" },
      { title: "Kind", cell: ({ kind }) => kind, class: "tight minor" },
      { title: "To", cell: target },
      { title: "Detail", cell: detail },
    ]),
    total > entries.length &&
      h("p", { class: "muted" }, `These are the newest ${entries.length} of ${total}.`),
  ];
}

/**
 * @param {Context} context
 * @param {string} id
 */
export function egressTab({ signal }, id) {
  /** @param {Egress} egress */
  const render = (egress) => [
    h("div", { class: "plots" }, showRules(egress), showSuggested(id, egress)),
    showLog(egress),
  ];
  return live(signal, () => get(`${sandboxPath(id)}/egress`), render, {
    layout: ({ suggested, allow }) => [suggested, allow],
  }).element;
}
