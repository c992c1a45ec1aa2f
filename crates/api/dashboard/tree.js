// A tree of checkpoints and sandboxes, drawn from left to right.

import { address, html, svg, when } from "./dom.js";

const [COLUMN, ROW, MARGIN] = [190, 30, 16];
const MOST_CHARACTERS = 26;

const short = (text) =>
  text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS - 1)}…` : text;

const parentOf = (it) => ("paused" in it ? it.checkpointID : it.parentID);

/** Gives each member a column and a row. A first child shares its parent's row. */
function layOut({ checkpoints, sandboxes }) {
  const known = new Set(checkpoints.map((it) => it.checkpointID));
  const below = Map.groupBy([...checkpoints, ...sandboxes], (it) =>
    known.has(parentOf(it)) ? parentOf(it) : null,
  );
  const childrenOf = (id, parent) =>
    (below.get(id) ?? []).map((it) => ({ it, parent })).toReversed();
  const placed = [];
  let row = 0;
  for (const open = childrenOf(null, null); open.length > 0;) {
    const node = open.pop();
    node.x = node.parent ? node.parent.x + COLUMN : MARGIN;
    node.y = MARGIN + ROW * row + 4;
    placed.push(node);
    const children = "paused" in node.it ? [] : childrenOf(node.it.checkpointID, node);
    if (children.length === 0) row += 1;
    for (const child of children) open.push(child);
  }
  return placed;
}

const edge = ({ x, y, parent }) => `M${parent.x} ${parent.y}V${y}H${x}`;

function mark({ it, x, y }, chosen) {
  if ("paused" in it) {
    const state = it.paused ? "paused" : "running";
    const origin = it.forkedFrom ? `, forked from ${it.forkedFrom}` : "";
    return svg(
      "a",
      { href: address("sandboxes", it.sandboxID), class: it.sandboxID === chosen && "chosen" },
      svg("title", {}, `${state} sandbox${origin}`),
      svg("circle", { cx: x, cy: y, r: 5, class: state }),
      svg("text", { x: x + 10, y: y + 4 }, it.sandboxID),
    );
  }
  const pairs = Object.entries(it.labels).map(([key, value]) => `${key}=${value}`);
  const words = [it.name, ...pairs].filter(Boolean).join(" ");
  return svg(
    "g",
    {},
    svg("title", {}, `checkpoint ${it.checkpointID}\n${when(it.createdAt)}\n${words}`),
    svg("rect", { x: x - 5, y: y - 5, width: 10, height: 10, rx: 2 }),
    svg("text", { x: x + 8, y: y - 6 }, short(words || it.checkpointID)),
  );
}

export function picture(tree, chosen) {
  const nodes = layOut(tree);
  const most = (axis) => nodes.reduce((far, node) => Math.max(far, node[axis]), 0);
  const drawing = svg(
    "svg",
    { width: most("x") + COLUMN, height: most("y") + MARGIN, role: "img", "aria-label": "Tree" },
    svg("path", {
      d: nodes
        .filter((node) => node.parent)
        .map(edge)
        .join(""),
    }),
    nodes.map((node) => mark(node, chosen)),
  );
  return html("div", {}, drawing, tree.truncated ? "The tree has more sandboxes than these." : "");
}
