// A shell in a sandbox, over its agent's process service.

import { accepted, get, path } from "./api.js";
import { html, problem } from "./dom.js";
import { Screen } from "./screen.js";

const ROWS = 24;
const CHARACTER_WIDTH = 7.3;
const MOST_MESSAGE_BYTES = 1 << 20;
const KEYS = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b", Delete: "\x1b[3~" };
const PAGES = { PageUp: "\x1b[5~", PageDown: "\x1b[6~" };
const ARROWS = {
  ArrowUp: "A",
  ArrowDown: "B",
  ArrowRight: "C",
  ArrowLeft: "D",
  Home: "H",
  End: "F",
};

const encoder = new TextEncoder();
const toBase64 = (text) =>
  btoa(Array.from(encoder.encode(text), (it) => String.fromCharCode(it)).join(""));
const fromBase64 = (text) => Uint8Array.from(atob(text), (it) => it.charCodeAt(0));

function typed({ key, ctrlKey, altKey, metaKey, shiftKey }, screen) {
  if (metaKey || (ctrlKey && shiftKey)) return null;
  if (key in ARROWS) return `\x1b${screen.applicationKeys ? "O" : "["}${ARROWS[key]}`;
  if ([...key].length > 1) return KEYS[key] ?? PAGES[key];
  if (ctrlKey && !altKey) return String.fromCharCode(key.toUpperCase().charCodeAt(0) & 31);
  return key;
}

function frame(message) {
  const bytes = encoder.encode(`\0\0\0\0\0${JSON.stringify(message)}`);
  new DataView(bytes.buffer).setUint32(1, bytes.length - 5);
  return bytes;
}

async function* messages(body) {
  const reader = body.getReader();
  let unread = new Uint8Array();
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    unread = new Uint8Array([...unread, ...read.value]);
    while (unread.length >= 5) {
      const end = 5 + new DataView(unread.buffer).getUint32(1);
      if (end > MOST_MESSAGE_BYTES) throw new Error("the guest sent a message that is too long");
      if (end > unread.length) break;
      yield JSON.parse(new TextDecoder().decode(unread.subarray(5, end)));
      unread = unread.slice(end);
    }
  }
}

async function run(signal, id, view) {
  const { envdAccessToken } = await get(path`/sandboxes/${id}`);
  const call = async (method, type, body, options) => {
    const headers = {
      "content-type": type,
      "e2b-sandbox-id": id,
      "x-access-token": envdAccessToken ?? "",
    };
    return accepted(
      await fetch(`/process.Process/${method}`, { method: "POST", headers, body, ...options }),
    );
  };
  const screen = new Screen(Math.floor((view.clientWidth - 32) / CHARACTER_WIDTH), ROWS);
  const process = { cmd: "/bin/bash", args: ["-l"] };
  const start = frame({ process, pty: { size: { cols: screen.columns, rows: ROWS } } });
  const reply = await call("Start", "application/connect+json", start, { signal });

  let pid;
  const tell = (method, message) =>
    call(method, "application/json", JSON.stringify({ process: { pid }, ...message }), {
      keepalive: true,
    });
  // One request at a time keeps the keys in order.
  let [waiting, sent] = ["", Promise.resolve()];
  const flush = () => {
    const text = waiting;
    waiting = "";
    return text && tell("SendInput", { input: { pty: toBase64(text) } }).catch(() => {});
  };
  const type = (event, text) => {
    if (!text) return;
    event.preventDefault();
    waiting += text;
    sent = sent.then(flush);
  };
  view.addEventListener("keydown", (event) => type(event, typed(event, screen)));
  view.addEventListener("paste", (event) => type(event, event.clipboardData.getData("text")));
  const hangUp = () => pid && tell("SendSignal", { signal: "SIGNAL_SIGKILL" }).catch(() => {});
  signal.addEventListener("abort", hangUp);
  addEventListener("pagehide", hangUp, { signal });

  const decoder = new TextDecoder();
  let drawing = 0;
  for await (const { event, error } of messages(reply.body)) {
    if (error) throw new Error(error.message);
    pid ??= event?.start?.pid;
    if (event?.end) pid = 0;
    if (!event?.data?.pty) continue;
    screen.write(decoder.decode(fromBase64(event.data.pty), { stream: true }));
    drawing ||= requestAnimationFrame(() => {
      drawing = 0;
      view.replaceChildren(...screen.draw());
      view.scrollTop = view.scrollHeight;
    });
  }
}

export function terminal(signal, id) {
  const place = html("div", { class: "terminal" });
  const click = async () => {
    const view = html("pre", {
      class: "screen",
      tabindex: 0,
      role: "log",
      "aria-label": "Terminal",
    });
    place.replaceChildren(view);
    view.focus();
    const failure = await run(signal, id, view).catch(problem);
    place.append(failure ?? "", button);
  };
  const button = html("button", { click }, "Open a shell");
  place.append(button);
  return place;
}
