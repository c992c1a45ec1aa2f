// Keeping a reply of the server's up to date, and saying so when it is not.

import { useEffect, useState } from "preact/hooks";
import { Failure, read, sleep } from "./api.js";
import { faint, html, problem } from "./ui.js";

const EVERY = 3000;
/** These seldom change, and each would be a line in the server's log. */
const [REFUSALS, AFTER_REFUSAL] = [[400, 403, 404], 30_000];
const LATE_AFTER = 5000;

/**
 * The latest reply stays after a failure, and `at` says when it came.
 * @template T
 * @typedef {{ url?: string | null, data?: T, next?: string | null, at?: Date, error?: Failure }} Poll
 */

/** Has everything on the page asked for again at once. */
export const refresh = () => dispatchEvent(new Event("refresh"));
document.addEventListener("visibilitychange", refresh);

/**
 * @template T
 * @param {string | null} url Nothing is asked while this is null.
 * @param {{ headers?: Labels, parse?: (text: string) => T }} [options]
 * @returns {Poll<T>}
 */
export function usePoll(url, { headers, parse = JSON.parse } = {}) {
  const [poll, setPoll] = useState(/** @type {Poll<T>} */ ({}));
  useEffect(() => {
    const leaving = new AbortController();
    const { signal } = leaving;
    /** @param {Poll<T>} change */
    const update = (change) =>
      signal.aborted || setPoll((old) => ({ ...(old.url === url && old), url, ...change }));
    const follow = async (/** @type {string} */ from) => {
      let wake = /** @type {(() => void) | undefined} */ (undefined);
      let known = /** @type {{ text: string, data: T } | undefined} */ (undefined);
      addEventListener("refresh", () => wake?.(), { signal });
      while (!signal.aborted) {
        const woken = new Promise((resolve) => (wake = () => resolve(null)));
        const silence = new Failure("the server is not answering");
        const late = setTimeout(() => update({ error: silence }), LATE_AFTER);
        let rest = EVERY;
        try {
          const reply = await read(from, signal, headers);
          const [text, next] = [await reply.text(), reply.headers.get("x-next-token")];
          if (!known || text !== known.text) known = { text, data: parse(text) };
          update({ data: known.data, next, at: new Date(), error: undefined });
        } catch (cause) {
          const error = Failure.of(cause);
          if (REFUSALS.includes(error.status)) rest = AFTER_REFUSAL;
          update(error.status === 404 ? { error, data: undefined } : { error });
        }
        clearTimeout(late);
        await (document.hidden ? woken : Promise.race([woken, sleep(rest)]));
      }
    };
    if (url) void follow(url);
    return () => leaving.abort();
  }, [url]);
  return poll.url === url ? poll : {};
}

/**
 * Draws a poll's reply. One that is out of date is dimmed, under a warning.
 * @template T
 * @param {Poll<T>} poll @param {(data: T) => unknown} draw
 */
export function loaded({ data, at, error }, draw) {
  if (data === undefined) return error ? problem(error.message) : faint("Loading…");
  const warning =
    error && problem(`Not updated since ${at?.toLocaleTimeString()}: ${error.message}.`);
  return html`<div>${warning}<div class=${error ? "stale" : ""}>${draw(data)}</div></div>`;
}
