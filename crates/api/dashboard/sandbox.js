// One sandbox, running or ended: what it is, what it did, its tree and a terminal.

import { atTimeout, sandboxActions } from "./actions.js";
import { now, path } from "./api.js";
import { History } from "./history.js";
import { loaded, usePoll } from "./poll.js";
import { stateOf, templateOf } from "./sandboxes.js";
import { TerminalPanel } from "./terminal.js";
import { TreePanel } from "./tree.js";
import { card, facts, html, labels, machine, span, state, when } from "./ui.js";

const FAULTS = new Map([
  ["agent", "agent: what ran in the sandbox caused it"],
  ["caller", "caller: a request to the server ended it"],
  ["platform", "platform: run the rollout again, and do not score it"],
]);

/** @param {string} time */
const left = (time) => span((Date.parse(time) - now()) / 1000);

/** @param {Sandbox} it @param {boolean} mayAct */
const summary = (it, mayAct) =>
  html`<div class="bar"><h1>${it.sandboxID}</h1>${stateOf(it)}<span class="bar end">${mayAct && sandboxActions(it)}</span></div>
    ${facts({
      "Time left":
        it.state === "running"
          ? `${left(it.endAt)}, and it is then ${atTimeout(it)}`
          : it.expiresAt && `${left(it.expiresAt)}, and it is then deleted`,
      Template: templateOf(it),
      Size: machine(it),
      Runtime:
        it.runtime === "qemu-emulated"
          ? "qemu-emulated, which is slow and no security boundary"
          : it.runtime,
      Started: when(it.startedAt),
      Metadata: Object.keys(it.metadata).length > 0 && labels(it.metadata),
    })}`;

/** @param {End} it */
const ending = (it) =>
  html`<div class="bar"><h1>${it.sandboxID}</h1>${state(it.cause)}</div>
    ${facts({
      Fault: FAULTS.get(it.fault),
      Detail: it.detail && html`<pre>${it.detail}</pre>`,
      Template: templateOf(it),
      Started: when(it.startedAt),
      Ended: when(it.endedAt),
      Metadata: Object.keys(it.metadata).length > 0 && labels(it.metadata),
    })}`;

/** @param {import("./ui.js").Place} place */
export function SandboxPage({ parts: [id], mayAct }) {
  const live = /** @type {import("./poll.js").Poll<Sandbox>} */ (usePoll(path`/sandboxes/${id}`));
  const isGone = live.data === undefined && live.error?.status === 404;
  const end = /** @type {import("./poll.js").Poll<End>} */ (
    usePoll(isGone ? path`/aenv/v1/ends/${id}` : null)
  );
  const head = isGone ? loaded(end, ending) : loaded(live, (it) => summary(it, mayAct));
  if (end.error?.status === 404) return html`<section>${head}</section>`;
  return html`<section>${head}</section>
    <${TerminalPanel} sandbox=${mayAct ? live.data : undefined} />
    <div class="columns">
      <div><${History} id=${id} mayRead=${mayAct} isGone=${isGone} /></div>
      ${card("Tree", html`<${TreePanel} id=${id} mayAct=${mayAct} />`)}
    </div>`;
}
