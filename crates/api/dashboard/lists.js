// Lists that the server filters and pages. Both are kept in the address, so Back and links work.

import { withQuery } from "./api.js";
import { loaded, usePoll } from "./poll.js";
import { html, submitted, table } from "./ui.js";

const here = () => location.hash.split("?")[0] || "#/sandboxes";

/**
 * Each field is a text with its placeholder, or a choice between values.
 * @param {URLSearchParams} query @param {Record<string, string | string[]>} fields
 */
export function filters(query, fields) {
  /** @param {[string, string | string[]]} entry */
  const field = ([name, kind]) => {
    const value = query.get(name) ?? "";
    if (typeof kind === "string") {
      return html`<input name=${name} aria-label=${name} placeholder=${kind} defaultValue=${value} />`;
    }
    const option = (/** @type {string} */ it) =>
      html`<option value=${it} defaultSelected=${it === value}>${it.replaceAll("_", " ") || `Any ${name}`}</option>`;
    return html`<select name=${name} aria-label=${name}>${["", ...kind].map(option)}</select>`;
  };
  const apply = submitted((values) => (location.hash = withQuery(here(), values)));
  return html`<form class="bar" key=${`${query}`} onSubmit=${apply}>
    ${Object.entries(fields).map(field)}<button>Filter</button>
  </form>`;
}

/**
 * The query's `cursor` has the token of each page up to this one.
 * @template T
 * @param {{ url: string, fields?: Record<string, string | null>, query: URLSearchParams, cursor?: string,
 *   headings: string[], cells: (item: T) => unknown[], empty?: unknown }} props
 */
export function Paged({ url, fields, query, cursor = "after", headings, cells, empty }) {
  const tokens = query.getAll(cursor);
  const poll = /** @type {import("./poll.js").Poll<T[]>} */ (
    usePoll(withQuery(url, { ...fields, nextToken: tokens.at(-1) }))
  );
  /** @param {string[]} pages */
  const turnTo = (pages) => () => {
    const changed = new URLSearchParams(query);
    changed.delete(cursor);
    for (const token of pages) changed.append(cursor, token);
    location.hash = `${here()}?${changed}`;
  };
  const buttons = html`<div class="bar">
    <button disabled=${tokens.length === 0} onClick=${turnTo(tokens.slice(0, -1))}>Previous</button>
    <button disabled=${!poll.next} onClick=${turnTo([...tokens, poll.next ?? ""])}>Next</button>
    Page ${tokens.length + 1}
  </div>`;
  const rows = loaded(
    poll,
    (items) => (items.length === 0 && empty) || table(headings, items.map(cells)),
  );
  return html`${(tokens.length > 0 || poll.next) && buttons}${rows}`;
}
