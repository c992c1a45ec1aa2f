// The small pieces that every view is made of. Preact makes a text node of every string.

import htm from "htm";
import { h } from "preact";

export const html = htm.bind(h);

/**
 * What the address and the key say. `parts` follow the view's name in the address.
 * @typedef {{ parts: string[], query: URLSearchParams, mayAct: boolean }} Place
 */

/** @param {string[]} parts */
export const address = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

/** @param {string} text @param {string[]} parts */
export const link = (text, ...parts) => html`<a class="id" href=${address(...parts)}>${text}</a>`;

/** @param {string} title @param {unknown} content */
export const card = (title, content) =>
  html`<section aria-label=${title}><h2>${title}</h2>${content}</section>`;

/** @param {string} message */
export const problem = (message) => html`<p class="problem" role="alert">${message}</p>`;

/** @param {string} text */
export const faint = (text) => html`<p class="faint">${text}</p>`;

/** @param {string} name */
export const state = (name) =>
  html`<span class="state ${name}">${name.replaceAll("_", " ")}</span>`;

/** @param {Labels} pairs */
export const labels = (pairs) =>
  Object.entries(pairs).map(([key, value]) =>
    key === "run"
      ? html`<a class="label" href=${address("runs", value)}>run=${value}</a>`
      : html`<span class="label">${key}=${value}</span>`,
  );

/** On a phone each row becomes a block, so every cell carries its heading. @param {string[]} headings @param {unknown[][]} rows */
export function table(headings, rows) {
  if (rows.length === 0) return faint("There are none.");
  /** @param {unknown[]} cells */
  const row = (cells) =>
    html`<tr>${cells.map((it, n) => html`<td data-heading=${headings[n]}>${it}</td>`)}</tr>`;
  return html`<table>
    <thead><tr>${headings.map((it) => html`<th>${it}</th>`)}</tr></thead>
    <tbody>${rows.map(row)}</tbody>
  </table>`;
}

/** Leaves out those that have no value. @param {Record<string, unknown>} pairs */
export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return html`<dl>${known.map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>`;
}

/** @param {string | undefined} time */
export const when = (time) => (time ? new Date(time).toLocaleString() : "never");

/** @param {number} seconds */
export function span(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800
    ? `${Math.round(seconds / 3600)} h`
    : `${Math.round(seconds / 86_400)} days`;
}

/** @param {number} bytes */
export const size = (bytes) =>
  bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

/** @param {{ cpuCount: number, memoryMB: number }} it */
export const machine = (it) => `${it.cpuCount} vCPU, ${it.memoryMB} MiB`;

/** Makes a form's handler of one that takes its fields. @param {(fields: Labels) => unknown} act */
export const submitted = (act) => (/** @type {SubmitEvent} */ event) => {
  event.preventDefault();
  const fields = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
  act(Object.fromEntries(fields.map(([name, value]) => [name, `${value}`.trim()])));
};
