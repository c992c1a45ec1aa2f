// Calls to the server. The key lasts as long as the tab, and is no cookie, so no other page can use it.

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (text) => sessionStorage.setItem("key", text),
  forget: () => sessionStorage.removeItem("key"),
};

export async function accepted(reply) {
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(refusal.message ?? reply.statusText), { status: reply.status });
}

export const send = async (path, options = {}) =>
  accepted(
    await fetch(path, { ...options, headers: { "x-api-key": key.get(), ...options.headers } }),
  );

export const get = async (path, options) => (await send(path, options)).json();

export async function page(path, query) {
  const given = Object.entries(query).filter(([, value]) => value);
  const reply = await send(`${path}?${new URLSearchParams(given)}`);
  return { items: await reply.json(), next: reply.headers.get("x-next-token") };
}

/** A template tag that keeps each value within its segment of a path. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));
