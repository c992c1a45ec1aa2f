// The list of sandboxes. The server filters and pages it, so its length does not matter.

import { page } from "./api.js";
import { html, labels, link, paged, state, when } from "./dom.js";

export const stateOf = (sandbox) => state(sandbox.asleep ? "asleep" : sandbox.state);

const twice = (text) => encodeURIComponent(encodeURIComponent(text.trim()));

function metadata(text) {
  const pairs = text.split(",").filter((pair) => pair.trim());
  return pairs.map((pair) => pair.split(/=(.*)/s, 2).map(twice).join("=")).join("&");
}

const option = (value, text) => html("option", { value }, text);

export function sandboxes(signal) {
  const states = [
    option("", "Any state"),
    option("running", "Running"),
    option("paused", "Paused"),
  ];
  const fields = {
    state: html("select", { "aria-label": "State" }, states),
    template: html("input", { placeholder: "Template", "aria-label": "Template" }),
    metadata: html("input", {
      placeholder: "run=17, task=parser",
      size: 40,
      "aria-label": "Metadata",
    }),
  };
  let filter = {};
  const list = paged(
    signal,
    (nextToken) => page("/v2/sandboxes", { ...filter, nextToken }),
    ["Sandbox", "State", "Template", "Size", "Started", "Metadata"],
    (it) => [
      link(it.sandboxID, "sandboxes", it.sandboxID),
      stateOf(it),
      it.alias ?? it.templateID,
      `${it.cpuCount} vCPU, ${it.memoryMB} MiB`,
      when(it.startedAt),
      labels(it.metadata),
    ],
  );
  const submit = (event) => {
    event.preventDefault();
    const template = fields.template.value.trim();
    filter = { state: fields.state.value, template, metadata: metadata(fields.metadata.value) };
    return list.restart();
  };
  const button = html("button", {}, "Filter");
  return [html("form", { class: "bar", submit }, Object.values(fields), button), list];
}
