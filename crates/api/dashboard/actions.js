// Buttons that change something.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { Failure, now, path, post, send } from "./api.js";
import { refresh } from "./poll.js";
import { address, faint, html, problem, submitted } from "./ui.js";

/**
 * With children, it first shows them as a form to confirm. A failure is shown in the same dialog.
 * @param {{ name: string, act: (fields: Labels) => Promise<unknown>, loses?: boolean, children?: unknown }} props
 */
export function Action({ name, act, loses, children }) {
  const [{ isOpen, isBusy, error }, set] = useState(
    /** @type {{ isOpen?: boolean, isBusy?: boolean, error?: Failure }} */ ({}),
  );
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => dialog.current?.showModal(), [isOpen]);
  /** @param {Labels} fields */
  const run = async (fields) => {
    set({ isOpen, isBusy: true });
    set(
      await act(fields).then(
        () => ({}),
        (cause) => ({ isOpen: true, error: Failure.of(cause) }),
      ),
    );
    refresh();
  };
  const doubt = error?.status === 0 ? ", so this may or may not have been done" : "";
  const form = html`<dialog ref=${dialog} onClose=${() => set({ isBusy })}>
    <form onSubmit=${submitted(run)}>
      <h2>${name}</h2>
      ${children}${error && problem(error.message + doubt)}
      <div class="bar">
        <button type="button" onClick=${() => set({ isBusy })}>Cancel</button>
        <button class=${loses ? "loses" : ""} disabled=${isBusy}>${name}</button>
      </div>
    </form>
  </dialog>`;
  const click = () => (children ? set({ isOpen: true }) : run({}));
  return html`<button disabled=${isBusy} onClick=${click}>${name}</button>${isOpen && form}`;
}

/** @param {string} before @param {Sandbox} [like] A sandbox that does the same at its timeout. */
const minutes = (before, like) =>
  html`<label>${before} <input name="minutes" type="number" min="1" max="525600" defaultValue="30" required /> minutes</label>
    ${faint(like ? `It is then ${atTimeout(like)}.` : "It then times out as its parent would have.")}`;

/** @param {Sandbox} it */
export const atTimeout = (it) => (it.lifecycle.onTimeout === "kill" ? "deleted" : "paused");

/** @param {Labels} fields */
const seconds = (fields) => 60 * Number(fields.minutes);

/** Forks a sandbox or a checkpoint, and opens the child. @param {string} url @param {Sandbox} [parent] */
function fork(url, parent) {
  /** @param {Labels} fields */
  const act = async (fields) => {
    const [{ sandbox, error }] = await (await post(url, { timeout: seconds(fields) })).json();
    if (error) throw new Failure(error.message, error.code);
    location.hash = address("sandboxes", sandbox.sandboxID);
  };
  return html`<${Action} name="Fork" act=${act}>${minutes("Let the copy run for", parent)}<//>`;
}

/** @param {Sandbox} it */
export function sandboxActions(it) {
  const url = path`/sandboxes/${it.sandboxID}`;
  /** @param {Labels} fields */
  const extend = async (fields) => {
    // Its trainer may have moved the deadline since the page last heard of it.
    const { endAt } = await (await send(url)).json();
    const left = Math.max(0, Math.ceil((Date.parse(endAt) - now()) / 1000));
    return post(`${url}/timeout`, { timeout: left + seconds(fields) });
  };
  /** @param {Labels} fields */
  const resume = (fields) => post(`${url}/connect`, { timeout: seconds(fields) });
  /** @param {Labels} fields */
  const checkpoint = ({ name }) => post(`/aenv/v1${url}/checkpoints`, name ? { name } : {});
  const byState =
    it.state === "paused"
      ? html`<${Action} key="resume" name="Resume" act=${resume}>${minutes("Let it run for", it)}<//>`
      : html`<${Action} key="pause" name="Pause" act=${() => post(`${url}/pause`)} />
          <${Action} key="extend" name="Extend" act=${extend}>${minutes("Let it run for another", it)}<//>`;
  return html`${byState}${fork(`${url}/fork`, it)}
    <${Action} name="Checkpoint" act=${checkpoint}>
      <label>Name <input name="name" /></label>
      ${faint("A checkpoint without a name expires once its tree has no sandbox.")}
    <//>
    <${Action} name="Delete" act=${() => send(url, { method: "DELETE" })} loses>
      <p>This deletes the memory and the disk of ${it.sandboxID}. It cannot be undone.</p>
    <//>`;
}

/** @param {Checkpoint} it @param {string} [sandbox] The open sandbox, unless it has ended. */
export function checkpointActions({ checkpointID, name }, sandbox) {
  const rollBack = () => post(path`/aenv/v1/sandboxes/${sandbox ?? ""}/rollback`, { checkpointID });
  return html`${fork(path`/aenv/v1/checkpoints/${checkpointID}/fork`)}
  ${
    sandbox &&
    html`<${Action} name="Roll back" act=${rollBack} loses>
    <p>This returns ${sandbox} to ${name ?? checkpointID}. Its present memory and disk are lost, unless you checkpoint it first.</p>
  <//>`
  }`;
}
