// Attempts, side by side.

import { button, empty, heading } from "../lib/widgets.js";
import { attempts, MAX_ATTEMPTS } from "../parts/attempts.js";

/**
 * @param {Context} context
 * @returns {View}
 */
export function compareScreen({ route, signal }) {
  const title = "Compare attempts";
  const ids = (route.path[1] ?? "").split(",").filter(Boolean).slice(0, MAX_ATTEMPTS);
  if (!ids.length)
    return { title, content: empty("Nothing to compare", "Select some sandboxes in the list first.") };
  const { element, refresh } = attempts(signal, ids);
  return { title, content: [heading(title, button("Refresh", refresh)), element] };
}
