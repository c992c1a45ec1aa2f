// Templates, their builds, and the log of a build.

import { path } from "./api.js";
import { Paged } from "./lists.js";
import { Log, stateName } from "./log.js";
import { usePoll } from "./poll.js";
import { card, html, link, machine, state, table, when } from "./ui.js";

const BUILD_HEADINGS = ["Template", "State", "Build", "Updated", "Failure"];

/** @param {Build} it */
const buildCells = (it) => [
  link(it.name, "templates", it.name),
  state(stateName(it.state)),
  link(it.build, "builds", it.build),
  when(it.updatedAt),
  typeof it.state === "object" && it.state.failed?.message,
];

/** @param {Template} it */
const templateCells = (it) => [
  link(it.aliases[0] ?? it.templateID, "templates", it.aliases[0] ?? it.templateID),
  it.image,
  machine(it),
  it.spawnCount,
  when(it.lastSpawnedAt),
  when(it.updatedAt),
];

/** @param {TemplateBuild} it */
const historyCells = (it) => [
  link(it.buildID, "builds", it.buildID),
  state(it.status),
  it.tags.join(", "),
  when(it.createdAt),
];

/** @param {{ query: URLSearchParams }} props */
function All({ query }) {
  const unbuilt = /** @type {import("./poll.js").Poll<Build[]>} */ (
    usePoll("/aenv/v1/builds?unbuilt=true")
  );
  const headings = ["Template", "From", "Size", "Starts", "Last started", "Updated"];
  const more = unbuilt.next && html`<p><a href="#/builds">There are more among the builds.</a></p>`;
  return [
    unbuilt.data?.[0] &&
      card("Not built yet", [table(BUILD_HEADINGS, unbuilt.data.map(buildCells)), more]),
    card(
      "Templates",
      html`<${Paged} url="/v2/templates" ...${{ query, headings, cells: templateCells }} />`,
    ),
  ];
}

/** @param {import("./ui.js").Place} place */
export function Templates({ parts: [template], query }) {
  if (!template) return html`<${All} query=${query} />`;
  const headings = ["Build", "State", "Tags", "Created"];
  return card(
    `Builds of ${template}`,
    html`<${Paged} url=${path`/templates/${template}/builds`} ...${{ query, headings, cells: historyCells }} />`,
  );
}

/** @param {import("./ui.js").Place} place */
export const Builds = ({ parts: [build], query }) =>
  build
    ? html`<${Log} build=${build} />`
    : card(
        "Builds of the last week",
        html`<${Paged} url="/aenv/v1/builds" query=${query} headings=${BUILD_HEADINGS} cells=${buildCells} />`,
      );
