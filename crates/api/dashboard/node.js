// A node's memory, cache and latencies, and in a cluster the list of nodes.

import { get, send } from "./api.js";
import { card, html, link, live, size, state, table } from "./dom.js";
import { plots } from "./latency.js";

const gauge = (used, most) =>
  html(
    "span",
    {},
    html("meter", { value: used, max: most || 1 }),
    ` ${size(used)} of ${size(most)}`,
  );

async function detail(node) {
  const options = { headers: node ? { "aenv-node": node } : {} };
  const [metrics, store] = await Promise.all([
    send("/metrics", options).then((reply) => reply.text()),
    get("/aenv/v1/store", options),
  ]);
  const value = (name) => Number(new RegExp(`^aenv_${name} (\\d+)`, "m").exec(metrics)?.[1]);
  const [total, { cache, local, pending }] = [
    value("memory_total_bytes"),
    store.nodes?.[node] ?? store,
  ];
  const reads = cache.hits + cache.misses;
  const memory = [
    ["In use", gauge(total - value("memory_free_bytes"), total)],
    ["By sandboxes", gauge(value("memory_guests_bytes"), total)],
    ["Sandboxes with a VMM", value("guests")],
    ["Pooled guests", value("pooled_guests")],
    ["Starts that wait", value("waiting_starts")],
  ];
  const storage = [
    ["Cache", gauge(cache.bytes, cache.limit_bytes)],
    ["Hit rate", reads ? `${((100 * cache.hits) / reads).toFixed(1)}%` : "no reads yet"],
    ["Fetched", size(cache.fetched_bytes)],
    ["On this disk", size(local.bytes)],
    ["Waiting to upload", size(pending.bytes)],
  ];
  const facts = [card("Memory", table([], memory)), card("Cache and store", table([], storage))];
  const latency = card("Latency, since the server started", plots(metrics));
  return html("div", {}, html("div", { class: "columns" }, facts), latency);
}

const cells = ({ id, name, state: condition, drained, report }) => [
  link(name, "nodes", id),
  state(drained ? "drained" : condition),
  report?.running,
  report && gauge(report.memory_total - report.memory_free, report.memory_total),
];

function fleet(entries) {
  const sorted = entries.toSorted((a, b) => a.name.localeCompare(b.name));
  return html("section", {}, table(["Node", "State", "Sandboxes", "Memory"], sorted.map(cells)));
}

export function nodes(signal, node) {
  let isAlone = false;
  const view = async () => {
    if (node || isAlone) return detail(node);
    try {
      return fleet(await get("/aenv/v1/nodes"));
    } catch (error) {
      // A single machine has no list.
      if (error.status !== 400) throw error;
      isAlone = true;
      return detail();
    }
  };
  return [live(signal, view)];
}
