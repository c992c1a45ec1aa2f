// Calls to the server. The key lasts as long as the tab, and is no cookie, so no other page can use it.

export const key = {
  get: () => sessionStorage.getItem("key"),
  /** Signs in, or with `null` out. @param {string | null} text @param {string} [why] */
  set(text, why) {
    if (text === null) sessionStorage.removeItem("key");
    else sessionStorage.setItem("key", text);
    dispatchEvent(new CustomEvent("key", { detail: why }));
  },
};

/** A failed call. Its status is 0 if there was no reply. */
export class Failure extends Error {
  /** @param {string} message */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  /** @param {unknown} error */
  static of(error) {
    return error instanceof Failure ? error : new Failure("the server cannot be reached");
  }
}

let clockOffset = 0;

/** The time by the server's clock, which deadlines are measured against. */
export const now = () => Date.now() + clockOffset;

/** @param {number} milliseconds @returns {Promise<void>} */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** @param {Response} reply */
export async function accepted(reply) {
  if (reply.ok) return reply;
  const { message } = await reply.json().catch(() => ({}));
  throw new Failure(message ?? `the server answered ${reply.status}`, reply.status);
}

/** @param {string} url @param {RequestInit & { headers?: Labels }} [options] */
export async function send(url, options = {}) {
  const headers = { "x-api-key": key.get() ?? "", ...options.headers };
  try {
    const reply = await fetch(url, { ...options, headers, cache: "no-store" });
    // The header has whole seconds, so a smaller difference means nothing.
    const offset = Date.parse(reply.headers.get("date") ?? "") - Date.now();
    clockOffset = Math.abs(offset) > 2000 ? offset : 0;
    return await accepted(reply);
  } catch (error) {
    const failure = Failure.of(error);
    if (failure.status === 401 && key.get() === headers["x-api-key"])
      key.set(null, failure.message);
    throw failure;
  }
}

/** Gives up after the longest wait of any route. @param {string} url @param {AbortSignal} signal */
export const read = (url, signal, headers = {}) =>
  send(url, { headers, signal: AbortSignal.any([signal, AbortSignal.timeout(60_000)]) });

/** @param {string} url @param {object} [body] */
export async function post(url, body = {}) {
  const headers = { "content-type": "application/json" };
  return send(url, { method: "POST", headers, body: JSON.stringify(body) });
}

/**
 * A template tag that keeps each value within its segment of a path.
 * @param {TemplateStringsArray} parts @param {string[]} values
 */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Leaves out empty fields. @param {string} url @param {Record<string, string | null | undefined>} fields */
export function withQuery(url, fields) {
  const given = Object.entries(fields).flatMap(([name, value]) => (value ? [[name, value]] : []));
  return `${url}?${new URLSearchParams(given)}`;
}
