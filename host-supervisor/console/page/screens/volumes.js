// Volumes, with what they hold.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, code, empty, heading, meter, muted, table } from "../lib/widgets.js";

/** @param {Volume} volume */
const use = ({ used_bytes, bytes: size }) =>
  used_bytes === null
    ? muted(`Up to ${bytes(size)}`)
    : [meter(used_bytes, size, "Used"), `${bytes(used_bytes)} of ${bytes(size)}`];

/**
 * @param {Context} context
 * @returns {View}
 */
export function volumesScreen({ me, signal }) {
  /** @param {Volume[]} volumes */
  function render(volumes) {
    const how = me.is_operator ? code("airlock volume create NAME") : "an SDK's Volume.create";
    if (!volumes.length)
      return empty("No volumes", "A volume is a folder that outlives sandboxes. Make one with ", how, ".");
    return table(volumes, (volume) => volume.id, [
      { title: "Name", cell: ({ name }) => h("span", { class: "name" }, name) },
      { title: "Owner", cell: volumes.some(({ owner }) => owner !== me.owner) && (({ owner }) => owner) },
      { title: "Used", cell: use, class: "use" },
      { title: "Node", cell: volumes.some(({ node }) => node) && (({ node }) => node ?? "All") },
      { title: "Created", cell: ({ created_ms }) => moment(created_ms), class: "minor" },
    ]);
  }
  // Measuring a volume may read its disk.
  const list = live(signal, () => get("/volumes"), render, { polled: false });
  return { title: "Volumes", content: [heading("Volumes", button("Refresh", list.refresh)), list.element] };
}
