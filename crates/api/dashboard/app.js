// Signing in, and choosing the view that the address names.

import { render } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import { key } from "./api.js";
import { Builds, Templates } from "./builds.js";
import { Nodes } from "./nodes.js";
import { loaded, usePoll } from "./poll.js";
import { Runs } from "./runs.js";
import { SandboxPage } from "./sandbox.js";
import { Ended, Sandboxes } from "./sandboxes.js";
import { card, html, problem, submitted } from "./ui.js";

const VIEWS = new Map(Object.entries({ Sandboxes, Ended, Runs, Templates, Builds, Nodes }));

/** Draws again at each such event, and gives the latest. @param {string} type */
function useEvent(type) {
  const [event, setEvent] = useState(
    /** @type {Event & { detail?: string } | undefined} */ (undefined),
  );
  useLayoutEffect(() => {
    addEventListener(type, setEvent);
    return () => removeEventListener(type, setEvent);
  }, []);
  return event;
}

/** @param {string | undefined} refusal */
const signIn = (refusal) =>
  card(
    "Sign in",
    html`<form class="bar" onSubmit=${submitted((fields) => key.set(fields.key))}>
        <input name="key" type="password" size="50" required pattern="\\s*[!-~]+\\s*" aria-label="API key" placeholder="API key" />
        <button>Sign in</button>
      </form>
      ${refusal ? problem(refusal) : html`<p class="faint"><code>aenv env</code> prints a key.</p>`}`,
  );

/** Unlike `decodeURIComponent`, this does not fail on a stray `%`. @param {string} part */
const decode = (part) => new URLSearchParams(`part=${part}`).get("part") ?? "";

function SignedIn() {
  useEvent("hashchange");
  const caller = /** @type {import("./poll.js").Poll<Caller>} */ (usePoll("/aenv/v1/caller"));
  const [where, query] = location.hash.split(/\?(.*)/s);
  const [, asked, ...parts] = where.split("/").map(decode);
  const current = [...VIEWS.keys()].find((name) => name.toLowerCase() === asked) ?? "Sandboxes";
  const View = current === "Sandboxes" && parts[0] ? SandboxPage : VIEWS.get(current);
  const { team, role } = caller.data ?? {};
  const names = [...VIEWS.keys()].filter(
    (name) => name !== "Nodes" || role === "admin" || team === "default",
  );
  /** @param {string} name */
  const tab = (name) =>
    html`<a href="#/${name.toLowerCase()}" aria-current=${name === current && "page"}>${name}</a>`;
  const place = { parts, query: new URLSearchParams(query), mayAct: role !== "read-only" };
  return html`<header>
      <strong>aenv</strong>
      <nav>${names.map(tab)}</nav>
      <span id="caller">${role && `${team} · ${role} `}<button onClick=${() => key.set(null)}>Sign out</button></span>
    </header>
    <main>${role ? html`<${View} key=${where} ...${place} />` : loaded(caller, () => null)}</main>`;
}

function App() {
  const refusal = useEvent("key")?.detail;
  return key.get()
    ? html`<${SignedIn} />`
    : html`<header><strong>aenv</strong></header><main>${signIn(refusal)}</main>`;
}

render(html`<${App} />`, document.body);
