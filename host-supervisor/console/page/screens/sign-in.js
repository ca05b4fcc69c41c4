// What a visitor with no session sees.

import { get, signIn } from "../lib/api.js";
import { field } from "../lib/dialog.js";
import { h, replace } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { code } from "../lib/widgets.js";

/**
 * @param {string} reason
 * @param {() => void} onSignedIn
 */
export async function signInScreen(reason, onSignedIn) {
  const problem = h("div");
  /** @param {unknown} said */
  const tell = (said) =>
    replace(problem, h("div", { class: "notice bad", role: "alert" }, h("span", {}, sentence(said))));
  if (reason) tell(reason);
  const key = h("input", { type: "password", required: true, autocomplete: "off", placeholder: "e2b_…" });

  /** @param {SubmitEvent} event */
  function onsubmit(event) {
    event.preventDefault();
    signIn(key.value).then(onSignedIn, tell);
  }

  /** @type {{method?: string}} */
  const { method } = await get("/session").catch(() => ({}));
  const hint = "The operator makes one with airlock key create.";
  const byKey = h(
    "form",
    { onsubmit },
    field("API key", key, hint),
    h("button", { class: "primary" }, "Sign in"),
  );
  const byLink = h(
    "p",
    {},
    "Run ",
    code("airlock console"),
    " on the host, and open the link that it prints.",
  );
  const reload = h("p", {}, "Reload this page once the server is back.");
  const title = h("h1", { class: "brand" }, h("img", { src: "/icon.svg", alt: "" }), "Airlock");
  return h(
    "main",
    { class: "sign-in card" },
    title,
    problem,
    method === "key" ? byKey : method ? byLink : reload,
  );
}
