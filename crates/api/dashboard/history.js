// What a sandbox has done, and what the platform has done to it.

import { path } from "./api.js";
import { coloured } from "./output.js";
import { loaded, usePoll } from "./poll.js";
import { card, faint, html, table, when } from "./ui.js";

/** @param {string | undefined} time */
const clock = (time) =>
  html`<span class="faint" title=${when(time)}>${new Date(time ?? 0).toLocaleTimeString()}</span>`;

/** @param {Command} it @param {Disturbance[]} disturbances */
function command(it, disturbances) {
  const [began, ended] = [Date.parse(it.startedAt), it.endedAt ? Date.parse(it.endedAt) : Infinity];
  const felt = disturbances.find(
    (by) => Date.parse(by.from) <= ended && (by.lasting || Date.parse(by.until) >= began),
  );
  const outcome =
    it.exitCode !== null && it.exitCode >= 0 ? `exit ${it.exitCode}` : (it.error ?? "no end seen");
  const kind = it.exitCode === 0 ? "ready" : it.endedAt ? "failed" : "faint";
  return html`<li>
    <div class="bar">
      ${clock(it.startedAt)}<span class=${kind}>${outcome}</span>
      ${it.endedAt && html`<span class="faint">${((ended - began) / 1000).toFixed(2)} s</span>`}
      ${felt && html`<span class="warning">during a disturbance: ${felt.kind}</span>`}
    </div>
    <pre class="step">${it.command ?? "(a command that began before the fork)"}</pre>
    ${it.stdout && html`<pre>${coloured(it.stdout)}</pre>`}
    ${it.stderr && html`<pre class="stderr">${coloured(it.stderr)}</pre>`}
  </li>`;
}

/** @param {SandboxHistory} history @param {Disturbance[]} disturbances */
function commands({ commands: all, droppedCommands }, disturbances) {
  if (all.length === 0) return faint("There are none.");
  const dropped = droppedCommands > 0 ? ` The ${droppedCommands} oldest are no longer kept.` : "";
  return html`${faint(`The newest is first. Each has the last 1 KiB of its output.${dropped}`)}
    <ul class="commands">${all.toReversed().map((it) => command(it, disturbances))}</ul>`;
}

/** @param {Disturbance} it */
const disturbanceCells = (it) => [
  html`<span class="warning">${it.kind}</span>`,
  clock(it.from),
  it.lasting ? "lasting" : clock(it.until),
  it.detail,
];

/** @param {LogEntry[]} entries */
const events = (entries) =>
  html`<pre class="log">${entries.toReversed().map((it) => html`<div class=${it.level}>${clock(it.at ?? it.timestamp)} ${it.message}</div>`)}</pre>`;

/** @param {{ id: string, mayRead: boolean, isGone: boolean }} props Only some keys `mayRead` commands. */
export function History({ id, mayRead, isGone }) {
  const history = /** @type {import("./poll.js").Poll<SandboxHistory>} */ (
    usePoll(mayRead ? path`/aenv/v1/sandboxes/${id}/history` : null)
  );
  const log = /** @type {import("./poll.js").Poll<{ logEntries: LogEntry[] }>} */ (
    usePoll(mayRead || isGone ? null : path`/sandboxes/${id}/logs`)
  );
  const disturbances = /** @type {import("./poll.js").Poll<Disturbance[]>} */ (
    usePoll(path`/aenv/v1/sandboxes/${id}/disturbances`)
  );
  const {
    refused = [],
    console: lines = [],
    events: entries = log.data?.logEntries ?? [],
  } = history.data ?? {};
  const refusedRows = refused.map((it) => [clock(it.at), it.kind, it.to]);
  return [
    card(
      "Commands",
      mayRead
        ? loaded(history, (it) => commands(it, disturbances.data ?? []))
        : faint("A read-only key is not shown commands."),
    ),
    card(
      "Disturbances",
      loaded(disturbances, (all) =>
        table(["Kind", "From", "Until", "Detail"], all.map(disturbanceCells)),
      ),
    ),
    refused.length > 0 && card("Refused connections", table(["First", "Kind", "To"], refusedRows)),
    entries.length > 0 && card("Events", events(entries)),
    lines.length > 0 && card("Console", html`<pre class="log">${coloured(lines.join("\n"))}</pre>`),
  ];
}
