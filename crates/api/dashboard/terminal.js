// The terminal on a sandbox's page, and the notice of input that has not arrived.

import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import { useLayoutEffect, useReducer, useRef, useState } from "preact/hooks";
import { Shell } from "./shell.js";
import { card, html, problem } from "./ui.js";

const MOST_SHOWN = 200;

/** Draws the shell in `box` until `signal` is aborted. @param {Shell} shell @param {HTMLElement} box @param {AbortSignal} signal */
function attach(shell, box, signal) {
  const fontFamily = getComputedStyle(box).getPropertyValue("--mono");
  const terminal = new Terminal({
    fontFamily,
    fontSize: 13,
    scrollback: 10_000,
    theme: { background: "#11151b" },
  });
  const fit = new FitAddon();
  const sizes = new ResizeObserver(() => fit.fit());
  const size = () => ({ cols: terminal.cols, rows: terminal.rows });
  terminal.loadAddon(fit);
  terminal.open(box);
  fit.fit();
  sizes.observe(box);
  terminal.focus();
  terminal.onResize(() => shell.resize(size()));
  terminal.onBinary((bytes) => shell.type(bytes));
  terminal.onData((text) =>
    shell.type(
      Array.from(new TextEncoder().encode(text), (it) => String.fromCharCode(it)).join(""),
    ),
  );
  addEventListener("beforeunload", (event) => shell.unsent && event.preventDefault(), { signal });
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    terminal.dispose();
  });
  void shell.run(size, (bytes) => new Promise((resolve) => terminal.write(bytes, resolve)), signal);
}

/** The style sheet shows this only after a moment, so that it does not flash at each key. @param {Shell} shell @param {() => void} focus */
function unsentInput(shell, focus) {
  const bytes = Uint8Array.from(shell.unsent.slice(0, MOST_SHOWN), (it) => it.charCodeAt(0));
  const shown =
    JSON.stringify(new TextDecoder().decode(bytes)) + (shell.unsent.length > MOST_SHOWN ? "…" : "");
  const isOver = shell.state === "ended";
  const fate = isOver
    ? "were not delivered"
    : shell.isInDoubt
      ? "are held, because the first of them may or may not have arrived"
      : "are waiting to be sent";
  /** @param {boolean} again */
  const settle = (again) => () => {
    shell.settle(again);
    focus();
  };
  return html`<div class="bar unsent" role="status">
    <span>${shell.unsent.length} bytes of input ${fate}: <code>${shown}</code></span>
    ${shell.isInDoubt && !isOver && html`<button onClick=${settle(true)}>Send them</button>`}
    <button onClick=${settle(false)}>Discard them</button>
  </div>`;
}

/** An open terminal stays on the page when its sandbox has ended. @param {{ sandbox?: Sandbox }} props */
export function TerminalPanel({ sandbox }) {
  const [shell, setShell] = useState(/** @type {Shell | undefined} */ (undefined));
  const [, redraw] = useReducer((/** @type {number} */ count) => count + 1, 0);
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => {
    const leaving = new AbortController();
    if (shell && box.current) attach(shell, box.current, leaving.signal);
    return () => leaving.abort();
  }, [shell]);

  const open =
    sandbox?.state === "running" &&
    (!shell || shell.state === "ended") &&
    html`<button onClick=${() => setShell(new Shell(sandbox, () => redraw(0)))}>Open a shell</button>`;
  if (!shell && !open) return null;
  const focus = () => box.current?.querySelector("textarea")?.focus();
  return card(
    "Terminal",
    html`${
      shell &&
      html`<div class="screen">
      <div ref=${box} />${shell.unsent && unsentInput(shell, focus)}
    </div>`
    }
    ${shell?.why && problem(shell.why)}${open}`,
  );
}
