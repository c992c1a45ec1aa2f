// One sandbox: what it is, its tree, a terminal and its log.

import { get, path } from "./api.js";
import { card, html, labels, live, when } from "./dom.js";
import { stateOf } from "./sandboxes.js";
import { terminal } from "./terminal.js";
import { picture } from "./tree.js";

async function summary(id) {
  const it = await get(path`/sandboxes/${id}`);
  const facts = `${it.alias ?? it.templateID} · ${it.cpuCount} vCPU, ${it.memoryMB} MiB`;
  const about = html("span", { class: "faint" }, `${facts} · started ${when(it.startedAt)}`);
  return html("div", { class: "bar" }, html("h1", {}, id), stateOf(it), about, labels(it.metadata));
}

const line = ({ timestamp, level, message }) => {
  const time = html("span", { class: "faint" }, new Date(timestamp).toLocaleTimeString());
  return html("div", { class: level }, time, `  ${message}`);
};

async function log(id) {
  const { logEntries } = await get(path`/sandboxes/${id}/logs`);
  return html("pre", { class: "log" }, logEntries.toReversed().map(line));
}

export function sandbox(signal, id) {
  const tree = live(signal, async () => picture(await get(path`/aenv/v1/trees/${id}`), id));
  const logged = card(
    "Log, newest first",
    live(signal, () => log(id)),
  );
  return [
    live(signal, () => summary(id)),
    card("Tree", html("div", { class: "picture" }, tree)),
    html("div", { class: "columns" }, card("Terminal", terminal(signal, id)), logged),
  ];
}
