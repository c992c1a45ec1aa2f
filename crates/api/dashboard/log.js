// A build's log. It opens at its end, and follows it unless the reader has scrolled up.

import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Failure, path, read, sleep } from "./api.js";
import { coloured } from "./output.js";
import { faint, html, problem, state } from "./ui.js";

/** The server gives this many lines at once. */
const PAGE = 1000;

/** `first` is the number of lines that come before these. @typedef {Progress & { first: number }} Part */

/** @param {BuildState} it */
export const stateName = (it) => (typeof it === "string" ? it : Object.keys(it)[0]);

/** @param {string} build @param {number} first @param {AbortSignal} signal @returns {Promise<Part>} */
const part = async (build, first, signal) => ({
  ...(await (await read(`${path`/aenv/v1/builds/${build}`}?from=${first}`, signal)).json()),
  first,
});

/** @param {string} build @param {AbortSignal} signal @param {(news: Part) => void} add @param {(error?: Failure) => void} fail */
async function follow(build, signal, add, fail) {
  for (let next = 0; !signal.aborted;) {
    try {
      let news = await part(build, next, signal);
      if (next === 0 && news.length > PAGE) news = await part(build, news.length - PAGE, signal);
      fail();
      add(news);
      next = news.first + news.lines.length;
      if (typeof news.state === "object" && next >= news.length) return;
      if (news.lines.length < PAGE) await sleep(300);
    } catch (error) {
      fail(Failure.of(error));
      await sleep(3000);
    }
  }
}

/** @param {string} build @param {number} length @param {AbortSignal} signal */
async function download(build, length, signal) {
  const lines = [];
  while (lines.length < length) lines.push(...(await part(build, lines.length, signal)).lines);
  const href = URL.createObjectURL(new Blob(lines.map((line) => `${line.text}\n`)));
  Object.assign(document.createElement("a"), { href, download: `${build}.log` }).click();
  URL.revokeObjectURL(href);
}

/** @param {{ build: string }} props */
export function Log({ build }) {
  const [log, setLog] = useState(/** @type {Part | undefined} */ (undefined));
  const [error, setError] = useState(/** @type {Failure | undefined} */ (undefined));
  const [leaving] = useState(() => new AbortController());
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  const isAtEnd = useRef(true);
  useEffect(() => {
    /** @param {Part} news */
    const add = (news) =>
      setLog((old) => {
        const lines = [...(old?.lines ?? []), ...news.lines];
        const dropped = isAtEnd.current ? Math.max(0, lines.length - 2 * PAGE) : 0;
        return { ...news, first: (old ?? news).first + dropped, lines: lines.slice(dropped) };
      });
    void follow(build, leaving.signal, add, setError);
    return () => leaving.abort();
  }, []);
  useLayoutEffect(() => {
    if (isAtEnd.current) box.current?.scrollTo(0, box.current.scrollHeight);
  }, [log]);
  const lines = useMemo(
    () =>
      log?.lines.map(
        (it, n) => html`<div key=${log.first + n} class=${it.kind}>${coloured(it.text)}</div>`,
      ),
    [log],
  );
  if (!log)
    return html`<section>${error ? problem(error.message) : faint("Waiting for the log…")}</section>`;

  const earlier = async () => {
    const { first, lines: more } = await part(build, Math.max(0, log.first - PAGE), leaving.signal);
    setLog((old) =>
      old?.first === log.first
        ? { ...old, first, lines: [...more.slice(0, old.first - first), ...old.lines] }
        : old,
    );
  };
  /** @param {{ currentTarget: HTMLElement }} event */
  const scrolled = ({ currentTarget: it }) =>
    (isAtEnd.current = it.scrollHeight - it.scrollTop - it.clientHeight < 20);
  const failure = typeof log.state === "object" ? log.state.failed : undefined;
  const range = `Lines ${log.first + 1} to ${log.first + log.lines.length} of ${log.length}`;
  return html`<section>
    <div class="bar">
      <h1>${build}</h1>${state(stateName(log.state))}
      <span class="bar end">
        ${log.length > 0 ? range : "This build has no log."}
        <button disabled=${log.first === 0} onClick=${() => earlier().catch(setError)}>Earlier lines</button>
        <button disabled=${log.length === 0} onClick=${() => download(build, log.length, leaving.signal).catch(setError)}>Download</button>
      </span>
    </div>
    ${error && problem(`The log may be out of date: ${error.message}.`)}
    ${failure && problem([failure.message, failure.hint].filter(Boolean).join("; "))}
    <pre class="log tall" ref=${box} onScroll=${scrolled}>${lines}</pre>
    ${failure?.output[0] && html`<h2>The last output of the step that failed</h2><pre class="log">${coloured(failure.output.join("\n"))}</pre>`}
  </section>`;
}
