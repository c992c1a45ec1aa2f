// The list of runs, and the sandboxes of one.

import { Action } from "./actions.js";
import { Failure, path, post, send } from "./api.js";
import { loaded, usePoll } from "./poll.js";
import { endList, sandboxList } from "./sandboxes.js";
import { card, html, link, span, table } from "./ui.js";

/** @param {Run} it */
const cells = (it) => [
  link(it.name, "runs", it.name),
  it.running,
  it.paused,
  it.leaseSeconds ? span(it.leaseSeconds) : "none",
];

function List() {
  const runs = /** @type {import("./poll.js").Poll<Run[]>} */ (usePoll("/aenv/v1/runs"));
  return html`<section>${loaded(runs, (all) => table(["Run", "Running", "Paused", "Lease"], all.map(cells)))}</section>`;
}

/** Fails unless the call has acted on every sandbox. @param {Promise<Response>} call */
async function sweep(call) {
  const left = Object.entries((await (await call).json()).failed);
  if (left.length > 0)
    throw new Failure(`${left.length} sandboxes are as they were; ${left[0].join(": ")}`, 500);
}

/** @param {import("./ui.js").Place} place */
export function Runs({ parts: [run], query, mayAct }) {
  if (!run) return html`<${List} />`;
  const url = path`/aenv/v1/runs/${run}`;
  /** @param {Labels} fields */
  const remove = (fields) =>
    sweep(send(`${url}?checkpoints=${"checkpoints" in fields}`, { method: "DELETE" }));
  const actions = html`<${Action} name="Pause all" act=${() => sweep(post(`${url}/pause`))} />
    <${Action} name="Delete all" act=${remove} loses>
      <p>This deletes every sandbox of the run, running or paused. It cannot be undone.</p>
      <label><input type="checkbox" name="checkpoints" /> Delete their checkpoints too</label>
    <//>`;
  return html`<div class="bar"><h1>${run}</h1>${mayAct && actions}</div>
    ${card("Sandboxes", sandboxList(query, run))}${card("Ended", endList(query, run))}`;
}
