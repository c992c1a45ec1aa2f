// Templates, the builds of one, and the log of a build.

import { get, page, path } from "./api.js";
import { card, html, link, live, paged, state, when } from "./dom.js";

const list = (signal) =>
  paged(
    signal,
    (nextToken) => page("/v2/templates", { nextToken }),
    ["Template", "Size", "Builds", "Starts", "Last started", "Updated"],
    (it) => [
      link(it.names[0] ?? it.templateID, "templates", it.templateID),
      `${it.cpuCount} vCPU, ${it.memoryMB} MiB`,
      it.buildCount,
      it.spawnCount,
      when(it.lastSpawnedAt),
      when(it.updatedAt),
    ],
  );

const builds = (signal, template) =>
  paged(
    signal,
    (nextToken) => page(path`/templates/${template}/builds`, { nextToken }),
    ["Build", "Status", "Tags", "Created"],
    (it) => [
      link(it.buildID, "templates", template, it.buildID),
      state(it.status),
      it.tags.join(", "),
      when(it.createdAt),
    ],
  );

function log(signal, build) {
  const lines = [];
  return live(signal, async () => {
    const news = await get(`${path`/aenv/v1/builds/${build}`}?from=${lines.length}`, { signal });
    lines.push(...news.lines.map((line) => line.text));
    const text = [...lines, news.state.failed?.message].filter(Boolean).join("\n");
    return html("pre", { class: "log" }, text || "This build has no log.");
  });
}

export function templates(signal, template, build) {
  if (!template) return [list(signal)];
  return [builds(signal, template), build ? card("Log", log(signal, build)) : ""];
}
