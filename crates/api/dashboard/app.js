// Signing in, and choosing the view that the address names.

import { get, key } from "./api.js";
import { card, html, problem } from "./dom.js";
import { nodes } from "./node.js";
import { sandbox } from "./sandbox.js";
import { sandboxes } from "./sandboxes.js";
import { templates } from "./templates.js";

const VIEWS = new Map([
  ["sandboxes", (signal, id) => (id ? sandbox(signal, id) : sandboxes(signal))],
  ["templates", templates],
  ["nodes", nodes],
]);
const main = document.querySelector("main");
const caller = document.querySelector("#caller");
let leaving = new AbortController();

function signIn(error) {
  const field = html("input", {
    type: "password",
    size: 50,
    required: true,
    "aria-label": "API key",
  });
  const submit = (event) => {
    event.preventDefault();
    key.set(field.value.trim());
    return show();
  };
  const form = html("form", { class: "bar", submit }, field, html("button", {}, "Sign in"));
  const hint = html("p", { class: "faint" }, "`aenv env` prints a key.");
  caller.replaceChildren();
  main.replaceChildren(card("API key", form, error ? problem(error) : hint));
}

function signOut() {
  key.forget();
  return show();
}

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  if (!key.get()) return signIn();
  try {
    const { team, role } = await get("/aenv/v1/caller", { signal });
    caller.replaceChildren(`${team} · ${role} `, html("button", { click: signOut }, "Sign out"));
    const [, asked, ...rest] = location.hash.split("/").map(decodeURIComponent);
    const name = VIEWS.has(asked) ? asked : "sandboxes";
    for (const link of document.querySelectorAll("nav a")) {
      link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    }
    main.replaceChildren(...VIEWS.get(name)(signal, ...rest));
  } catch (error) {
    if (!signal.aborted) signIn(error);
  }
}

addEventListener("hashchange", show);
await show();
