// A shell in a sandbox, over its agent's process service.
//
// Input goes out one request at a time, so it stays in order. While the connection is lost, input
// waits. After a request has failed nobody knows whether it arrived, so the user decides.

import { accepted, Failure, path, read, sleep } from "./api.js";

const MOST_MESSAGE_BYTES = 1 << 20;
const INPUT_BYTES = 16 << 10;

/** @typedef {{ cols: number, rows: number }} Size */

/** @param {object} message */
function frame(message) {
  const bytes = new TextEncoder().encode(`\0\0\0\0\0${JSON.stringify(message)}`);
  new DataView(bytes.buffer).setUint32(1, bytes.length - 5);
  return bytes;
}

/** Reads a stream of the Connect protocol. @param {Response} reply */
async function* messages(reply) {
  const reader = reply.body?.getReader();
  let unread = new Uint8Array();
  for (let piece; (piece = (await reader?.read())?.value);) {
    const joined = new Uint8Array(unread.length + piece.length);
    joined.set(unread);
    joined.set(piece, unread.length);
    unread = joined;
    while (unread.length >= 5) {
      const end = 5 + new DataView(unread.buffer, unread.byteOffset).getUint32(1);
      if (end > MOST_MESSAGE_BYTES)
        throw new Failure("the guest sent a message that is too long", 404);
      if (end > unread.length) break;
      yield JSON.parse(new TextDecoder().decode(unread.subarray(5, end)));
      unread = unread.subarray(end);
    }
  }
}

export class Shell {
  /** @type {"starting" | "open" | "away" | "ended"} */
  state = "starting";
  /** Why it is away or has ended. */
  why = "";
  /** The input that is not known to have arrived, with a character for each byte. */
  unsent = "";
  /** Whether the start of `unsent` was in a request that failed. */
  isInDoubt = false;
  #inFlight = 0;
  // After a rollback a process id could be another program's.
  #process = { tag: `dashboard-${crypto.getRandomValues(new BigUint64Array(1))[0]}` };
  #sandbox;
  #changed;

  /** @param {Sandbox} sandbox @param {() => void} changed Called when a public field has changed. */
  constructor(sandbox, changed) {
    this.#sandbox = sandbox;
    this.#changed = changed;
  }

  /** @param {() => Size} size @param {(bytes: Uint8Array) => Promise<void>} write @param {AbortSignal} signal */
  async run(size, write, signal) {
    const hangUp = () =>
      this.#tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true }).catch(() => {});
    signal.addEventListener("abort", hangUp);
    addEventListener("pagehide", hangUp, { signal });
    while (!signal.aborted) {
      try {
        for await (const { event, error } of messages(await this.#connect(size(), signal))) {
          if (error) throw new Failure(error.message, error.code === "not_found" ? 404 : 500);
          if (event?.end)
            return this.#become("ended", `The shell has ended with ${event.end.status}.`);
          if (event?.start) this.#become("open", "");
          if (event?.start) this.resize(size());
          if (event?.data?.pty)
            await write(Uint8Array.from(atob(event.data.pty), (it) => it.charCodeAt(0)));
        }
        throw new Failure("the connection has closed");
      } catch (cause) {
        const { status, message } = Failure.of(cause);
        if (this.state === "starting" || status === 404)
          return this.#become("ended", `There is no shell: ${message}.`);
        this.#become("away", `Reconnecting: ${message}. Output from just now may be missing.`);
        await sleep(1000);
      }
    }
  }

  /** @param {string} bytes */
  type(bytes) {
    this.unsent += bytes;
    void this.#flush();
  }

  /** Ends the doubt. It discards the input that is waiting, unless `again` has it sent. @param {boolean} again */
  settle(again) {
    if (!again) this.unsent = this.unsent.slice(0, this.#inFlight);
    this.isInDoubt = false;
    void this.#flush();
  }

  /** If this fails, the size is sent again when the connection is back. @param {Size} size */
  resize(size) {
    if (this.state === "open") this.#tell("Update", { pty: { size } }).catch(() => {});
  }

  /** @param {Size} size @param {AbortSignal} signal */
  async #connect(size, signal) {
    const type = "application/connect+json";
    if (this.state === "starting") {
      const process = { cmd: "/bin/bash", args: ["-l"], envs: { TERM: "xterm-256color" } };
      return this.#call("Start", type, {
        body: frame({ process, pty: { size }, ...this.#process }),
        signal,
      });
    }
    // A request to the agent could resume a sandbox that somebody has paused on purpose.
    const { state } = await (
      await read(path`/sandboxes/${this.#sandbox.sandboxID}`, signal)
    ).json();
    if (state === "paused") throw new Failure("the sandbox is paused");
    return this.#call("Connect", type, { body: frame({ process: this.#process }), signal });
  }

  async #flush() {
    while (this.unsent && this.state === "open" && !this.isInDoubt && this.#inFlight === 0) {
      const bytes = this.unsent.slice(0, INPUT_BYTES);
      this.#inFlight = bytes.length;
      this.#changed();
      try {
        await this.#tell("SendInput", { input: { pty: btoa(bytes) } });
        this.unsent = this.unsent.slice(bytes.length);
      } catch {
        this.isInDoubt = true;
      }
      this.#inFlight = 0;
    }
    this.#changed();
  }

  /** @param {Shell["state"]} state @param {string} why */
  #become(state, why) {
    [this.state, this.why] = [state, why];
    void this.#flush();
  }

  /** @param {string} method @param {object} message @param {RequestInit} [options] */
  #tell(method, message, options) {
    const body = JSON.stringify({ process: this.#process, ...message });
    return this.#call(method, "application/json", { body, ...options });
  }

  /** @param {string} method @param {string} type @param {RequestInit} options */
  async #call(method, type, options) {
    const { sandboxID, envdAccessToken = "" } = this.#sandbox;
    const headers = {
      "content-type": type,
      "e2b-sandbox-id": sandboxID,
      "x-access-token": envdAccessToken,
    };
    return accepted(
      await fetch(`/process.Process/${method}`, { method: "POST", headers, ...options }),
    );
  }
}
