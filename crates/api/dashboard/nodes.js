// A node's memory, store and latencies, and in a cluster the list of nodes.

import { useRef } from "preact/hooks";
import { plots } from "./latency.js";
import { loaded, usePoll } from "./poll.js";
import { card, facts, faint, html, link, problem, size, state, table } from "./ui.js";

/** The value of the metric `memory_pressure` from which new sandboxes get no room. */
const FULL = 2;

/** @param {number} used @param {number} most @param {string} [trouble] */
const gauge = (used, most, trouble) =>
  html`<span class=${trouble ? "gauge short" : "gauge"}>
    <progress value=${used} max=${most || 1} /> ${size(used)} of ${size(most)}${trouble && `, ${trouble}`}
  </span>`;

/** @param {number} total @param {number} free @param {number} waiting @param {boolean} isFull */
const memory = (total, free, waiting, isFull) =>
  gauge(
    total - free,
    total,
    waiting > 0 ? `starts waiting: ${waiting}` : isFull ? "no room for another sandbox" : "",
  );

/** @param {string} metrics */
function memoryFacts(metrics) {
  /** @param {string} name */
  const value = (name) => Number(new RegExp(`^aenv_${name} (\\d+)`, "m").exec(metrics)?.[1]);
  return facts({
    "In use": memory(
      value("memory_total_bytes"),
      value("memory_free_bytes"),
      value("waiting_starts"),
      value("memory_pressure") >= FULL,
    ),
    "By sandboxes": size(value("memory_guests_bytes")),
    "Sandboxes awake": value("guests"),
    "Pooled guests": value("pooled_guests"),
  });
}

/** @param {Store | null | undefined} store */
function storeFacts(store) {
  if (!store) return faint("The node did not answer.");
  const { hits, misses, bytes, limit_bytes: limit } = store.cache;
  return facts({
    "On this disk": `${size(store.local.bytes)}, with ${size(store.free_bytes)} free`,
    "Waiting to upload": size(store.pending.bytes),
    "Uploads fail": store.upload_problem && problem(store.upload_problem),
    Cache: gauge(bytes, limit),
    "Hit rate": hits + misses ? `${((100 * hits) / (hits + misses)).toFixed(1)}%` : "no reads yet",
  });
}

/** @param {{ node?: string }} props */
function Detail({ node }) {
  const metrics = usePoll("/metrics", {
    headers: node ? { "aenv-node": node } : {},
    parse: String,
  });
  const store = /** @type {import("./poll.js").Poll<Store>} */ (usePoll("/aenv/v1/store"));
  return html`<div class="columns">
      ${card("Memory", loaded(metrics, memoryFacts))}
      ${card(
        "Store",
        loaded(store, (all) => storeFacts(node ? all.nodes?.[node] : all)),
      )}
    </div>
    ${card("Latency since the server started", loaded(metrics, plots))}`;
}

/** The last report of a node that is down says nothing of the present. @param {ClusterNode} node */
function cells({ id, name, state: condition, drained, report }) {
  const it = ["dead", "stopped"].includes(condition) ? undefined : report;
  return [
    link(name, "nodes", id),
    html`${state(condition)}${drained && ", drained"}`,
    it?.running,
    it && memory(it.memory_total, it.memory_free, it.waiting, it.room === 0),
  ];
}

/** @param {import("./ui.js").Place} place */
export function Nodes({ parts: [node] }) {
  const nodes = /** @type {import("./poll.js").Poll<ClusterNode[]>} */ (usePoll("/aenv/v1/nodes"));
  // A single machine has no list.
  const isAlone = useRef(false);
  isAlone.current ||= nodes.error?.status === 400;
  if (isAlone.current) return html`<${Detail} />`;
  if (node)
    return html`<div class="bar"><h1>${nodes.data?.find((it) => it.id === node)?.name ?? node}</h1></div><${Detail} node=${node} />`;
  return html`<section>${loaded(nodes, (all) => table(["Node", "State", "Sandboxes", "Memory"], all.map(cells)))}</section>`;
}
