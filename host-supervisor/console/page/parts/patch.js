// One file's part of a patch.

import { h } from "../lib/dom.js";
import { textBox } from "../lib/widgets.js";

/** These lines of a header only repeat the file's name and status. */
const OBVIOUS = /^(diff --git |index |--- |\+\+\+ |(new|deleted) file mode 100644)/;
/** @type {Record<string, string>} */
const CLASSES = { "+": "added", "-": "deleted", "@": "hunk" };

/**
 * @param {string} name
 * @param {string} patch
 */
export function showPatch(name, patch) {
  let isHeader = true;
  const lines = patch.split("\n").flatMap((line) => {
    isHeader = line.startsWith("diff --git ") || (isHeader && !line.startsWith("@@"));
    if (!line || (isHeader && OBVIOUS.test(line))) return [];
    return h("div", { class: isHeader ? "hunk" : CLASSES[line.charAt(0)] }, line);
  });
  return h("div", { class: "patch" }, textBox(`Changes to ${name}`, lines));
}
