// The lists of sandboxes that exist, and of those that have ended.

import { withQuery } from "./api.js";
import { filters, Paged } from "./lists.js";
import { html, labels, link, machine, state, when } from "./ui.js";

const CAUSES = [
  "killed",
  "timed_out",
  "out_of_memory",
  "out_of_disk",
  "crashed",
  "shut_down",
  "platform_fault",
];
const [ID, METADATA] = ["Id, or its start", "run=17, task=parser"];

/** @param {Sandbox} it */
export const stateOf = (it) => state(it.asleep ? "asleep" : it.state);

/** @param {Identity} it */
export const templateOf = (it) => link(it.alias ?? it.templateID, "templates", it.templateID);

/** Encodes pairs as E2B's SDKs do. @param {string[][]} pairs */
const encode = (pairs) =>
  pairs
    .map((pair) => pair.map((it) => encodeURIComponent(encodeURIComponent(it))).join("="))
    .join("&");

/** @param {URLSearchParams} query @param {string} [run] */
function commonFields(query, run) {
  const typed = (query.get("metadata") ?? "").split(",").filter((pair) => pair.trim());
  const pairs = typed.map((pair) => pair.split(/=(.*)/s, 2).map((it) => it.trim()));
  return { idPrefix: query.get("id"), metadata: encode(run ? [["run", run]] : pairs) };
}

/** @param {Sandbox} it */
const sandboxCells = (it) => [
  link(it.sandboxID, "sandboxes", it.sandboxID),
  stateOf(it),
  templateOf(it),
  machine(it),
  when(it.startedAt),
  labels(it.metadata),
];

/** @param {URLSearchParams} query @param {string} [run] */
export function sandboxList(query, run) {
  const fields = {
    ...commonFields(query, run),
    state: query.get("state"),
    template: query.get("template"),
  };
  const ended = withQuery("#/ended", { id: query.get("id"), metadata: query.get("metadata") });
  const empty =
    !run &&
    html`<p class="faint">There are none. <a href=${ended}>Look among those that have ended.</a></p>`;
  const headings = ["Sandbox", "State", "Template", "Size", "Started", "Metadata"];
  return html`<${Paged} url="/v2/sandboxes" ...${{ fields, query, headings, cells: sandboxCells, empty }} />`;
}

/** @param {End} it */
const endCells = (it) => [
  link(it.sandboxID, "sandboxes", it.sandboxID),
  state(it.cause),
  it.fault,
  templateOf(it),
  when(it.endedAt),
  labels(it.metadata),
];

/** @param {URLSearchParams} query @param {string} [run] */
export function endList(query, run) {
  const fields = { ...commonFields(query, run), cause: query.get("cause") };
  const headings = ["Sandbox", "Cause", "Fault", "Template", "Ended", "Metadata"];
  return html`<${Paged} url="/aenv/v1/ends" cursor="endedAfter" ...${{ fields, query, headings, cells: endCells }} />`;
}

/** @param {import("./ui.js").Place} place */
export const Sandboxes = ({ query }) =>
  html`${filters(query, { id: ID, state: ["running", "paused"], template: "Template", metadata: METADATA })}
    <section>${sandboxList(query)}</section>`;

/** @param {import("./ui.js").Place} place */
export const Ended = ({ query }) =>
  html`${filters(query, { id: ID, cause: CAUSES, metadata: METADATA })}<section>${endList(query)}</section>`;
