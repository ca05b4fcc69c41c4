// Signs in, draws the frame, and shows the screen that the address names.

import { events, get, request, session, signIn, signOut } from "./lib/api.js";
import { h, replace, update } from "./lib/dom.js";
import { live } from "./lib/live.js";
import { button, empty, muted, toasts } from "./lib/widgets.js";
import { sandboxScreen } from "./sandbox/screen.js";
import { approvalsScreen } from "./screens/approvals.js";
import { compareScreen } from "./screens/compare.js";
import { healthScreen } from "./screens/health.js";
import { sandboxesScreen } from "./screens/sandboxes.js";
import { secretsScreen } from "./screens/secrets.js";
import { signInScreen } from "./screens/sign-in.js";
import { templatesScreen } from "./screens/templates.js";
import { volumesScreen } from "./screens/volumes.js";

const LINK_PREFIX = "#token=";
const MENU = ["Sandboxes", "Approvals", "Templates", "Volumes", "Secrets", "Health"];
/** @type {Map<string, (context: Context) => View>} */
const SCREENS = new Map([
  ["sandboxes", (context) => (context.route.path[1] ? sandboxScreen : sandboxesScreen)(context)],
  ["compare", compareScreen],
  ["approvals", approvalsScreen],
  ["templates", templatesScreen],
  ["volumes", volumesScreen],
  ["secrets", secretsScreen],
  ["health", healthScreen],
]);

let current = new AbortController();

/** Takes down what was shown, which may be another owner's. The result aborts when something else takes over. */
function clear() {
  current.abort();
  current = new AbortController();
  replace(document.body, h("main", {}, h("p", { class: "loading", role: "status" }, "Loading…")));
  replace(toasts, null);
  return current.signal;
}

/** @returns {Route} */
function currentRoute() {
  const [path = "", query] = location.hash.slice(1).split("?");
  const parts = path.split("/").filter(Boolean);
  return { path: parts.length ? parts : ["sandboxes"], query: new URLSearchParams(query) };
}

/** @returns {View} */
const notFound = () => ({
  title: "Not found",
  content: empty("No such page", "Choose one from the menu above."),
});

/**
 * @param {Me} me
 * @param {AbortSignal} signal
 */
function showConsole(me, signal) {
  const menu = h("nav", { "aria-label": "Menu" });
  const main = h("main", { tabindex: -1 });
  let leaving = new AbortController();
  let waiting = 0;
  /** @type {View | undefined} */
  let view;

  function showMenu() {
    const [current] = currentRoute().path;
    const link = (/** @type {string} */ title, name = title.toLowerCase()) => {
      const count =
        name === "approvals" && waiting > 0 && h("span", { class: "badge warn" }, String(waiting));
      return h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, title, count);
    };
    update(
      menu,
      MENU.map((title) => link(title)),
    );
    document.title = `${waiting ? `(${waiting}) ` : ""}${view?.title} · Airlock`;
  }

  function showRoute() {
    const route = currentRoute();
    if (!view?.navigate?.(route)) {
      leaving.abort();
      leaving = new AbortController();
      const screen = SCREENS.get(route.path[0] ?? "") ?? notFound;
      view = screen({ me, route, signal: AbortSignal.any([signal, leaving.signal]) });
      replace(main, view.content);
      scrollTo(0, 0);
    }
    // The link that had the focus may have gone with its screen.
    if (document.activeElement === document.body) main.focus({ preventScroll: true });
    showMenu();
  }

  /** @param {Waiting[]} all */
  function countWaiting(all) {
    waiting = all.length;
    showMenu();
    return null;
  }

  const brand = h(
    "span",
    { class: "brand", title: `Version ${me.version}` },
    h("img", { src: "/icon.svg", alt: "" }),
    "Airlock",
  );
  const who = h(
    "div",
    { class: "actions" },
    muted(me.is_operator ? "Operator" : me.owner),
    button("Sign out", () => request("/me", { method: "DELETE" }).finally(() => signOut(""))),
  );
  replace(document.body, [h("header", {}, brand, menu, who), main, toasts]);
  live(signal, () => get("/waiting"), countWaiting, { quiet: true, inBackground: true });
  addEventListener("hashchange", () => location.hash.startsWith(LINK_PREFIX) || showRoute(), { signal });
  showRoute();
}

/** @param {string} reason */
async function showSignIn(reason) {
  const signal = clear();
  document.title = "Sign in · Airlock";
  const screen = await signInScreen(reason, start);
  if (signal.aborted) return;
  replace(document.body, screen);
  document.querySelector("input")?.focus();
}

async function start() {
  const signal = clear();
  try {
    if (location.hash.startsWith(LINK_PREFIX)) {
      const token = location.hash.slice(LINK_PREFIX.length);
      history.replaceState(null, "", "/");
      // A link that this browser has used already leads to the session that it gave.
      await signIn(token).catch((error) => session() ?? Promise.reject(error));
    }
    if (!session()) return await showSignIn("");
    /** @type {Me} */
    const me = await get("/me");
    if (!signal.aborted) showConsole(me, signal);
  } catch (error) {
    if (!signal.aborted) await showSignIn(error instanceof Error ? error.message : "");
  }
}

events.addEventListener("signed-out", (event) =>
  showSignIn(/** @type {CustomEvent<string>} */ (event).detail),
);
addEventListener("hashchange", () => location.hash.startsWith(LINK_PREFIX) && start());
// Another tab has signed in or out, perhaps as another owner.
addEventListener("storage", start);
start();
