// A tree of checkpoints and sandboxes, with a row for each.

import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { checkpointActions } from "./actions.js";
import { path } from "./api.js";
import { loaded, usePoll } from "./poll.js";
import { faint, html, labels, link, state, when } from "./ui.js";

const [LANE, ROW] = [18, 32];

/** @typedef {{ it: Checkpoint | Leaf, parent?: Member, children: Member[], weight: number, x: number, y: number }} Member */

/**
 * A plain fork hangs below the sandbox that it is a copy of, for as long as both have the same last checkpoint.
 * @param {Tree} tree @returns {Member[]} The roots.
 */
function connect({ checkpoints, sandboxes }) {
  /** @type {Map<string | undefined, Member>} */
  const members = new Map();
  for (const it of [...checkpoints, ...sandboxes]) {
    members.set("paused" in it ? it.sandboxID : it.checkpointID, {
      it,
      children: [],
      weight: 1,
      x: 0,
      y: 0,
    });
  }
  for (const member of members.values()) {
    const { it } = member;
    const original = "paused" in it ? members.get(it.forkedFrom) : undefined;
    const above = members.get("paused" in it ? it.checkpointID : it.parentID);
    member.parent = original?.it.checkpointID === it.checkpointID ? original : above;
    member.parent?.children.push(member);
  }
  return [...members.values()].filter((member) => !member.parent);
}

/** The largest branch goes last and straight down, so that a long line does not drift to the right. @param {Tree} tree */
function layOut(tree) {
  const roots = connect(tree);
  const downwards = [...roots];
  for (const member of downwards) downwards.push(...member.children);
  for (const { parent, weight } of downwards.toReversed()) if (parent) parent.weight += weight;

  const rows = [];
  for (let open = roots.toReversed(), member; (member = open.pop());) {
    member.x ||= LANE / 2;
    member.y = ROW * (rows.push(member) - 0.5);
    const children = member.children.toSorted((a, b) => a.weight - b.weight).toReversed();
    for (const [n, child] of children.entries())
      child.x = member.x + (n === 0 && child.weight > 1 ? 0 : LANE);
    open.push(...children);
  }
  return rows;
}

/** @param {Member} member */
const mark = ({ it, x, y }) =>
  "paused" in it
    ? html`<circle cx=${x} cy=${y} r="5" class=${it.paused ? "paused" : "running"} />`
    : html`<rect x=${x - 5} y=${y - 5} width="10" height="10" rx="2" />`;

/** @param {Tree} tree @param {string} id @param {boolean} mayAct */
function draw(tree, id, mayAct) {
  const rows = layOut(tree);
  const open = tree.sandboxes.find((it) => it.sandboxID === id)?.sandboxID;
  /** @param {Member} member */
  const row = ({ it, x }) => {
    const style = `padding-left: ${x + LANE}px`;
    return "paused" in it
      ? html`<li key=${it.sandboxID} style=${style} aria-current=${it.sandboxID === id}>
          ${link(it.sandboxID, "sandboxes", it.sandboxID)}${state(it.paused ? "paused" : "running")}
          ${it.forkedFrom && html`<span class="faint">fork of ${it.forkedFrom}</span>`}
        </li>`
      : html`<li key=${it.checkpointID} style=${style} title=${when(it.createdAt)}>
          ${it.name && html`<strong>${it.name}</strong>`}<span class="id faint">${it.checkpointID}</span>
          ${labels(it.labels)}${mayAct && checkpointActions(it, open)}
        </li>`;
  };
  const edges = rows.map(({ parent, x, y }) =>
    parent ? `M${parent.x} ${parent.y}V${y}H${x}` : "",
  );
  return html`<svg aria-hidden="true"><path d=${edges.join("")} />${rows.map(mark)}</svg><ul>${rows.map(row)}</ul>`;
}

/** @param {{ id: string, mayAct: boolean }} props */
export function TreePanel({ id, mayAct }) {
  const poll = /** @type {import("./poll.js").Poll<Tree>} */ (usePoll(path`/aenv/v1/trees/${id}`));
  const picture = useMemo(() => poll.data && draw(poll.data, id, mayAct), [poll.data]);
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => {
    const own = box.current?.querySelector("[aria-current=true]");
    if (own instanceof HTMLElement)
      box.current?.scrollTo(0, own.offsetTop - box.current.clientHeight / 2);
  }, [Boolean(picture)]);
  if (poll.error?.status === 404) return faint("It is not in a tree any more.");
  return loaded(
    poll,
    (tree) => html`<div class="tree" ref=${box}>${picture}</div>
    ${tree.truncated && faint("The tree has more sandboxes than these.")}`,
  );
}
