// A cluster of two nodes, each of which has memory for only a few sandboxes.

import assert from "node:assert/strict";
import { test } from "node:test";
import { api, button, inShell, open, page, photograph, shows, signIn } from "./browser.ts";

const create = (node: string) =>
  api("POST", "/sandboxes", { templateID: "tiny", timeout: 600, metadata: { run: "one" } }, { "aenv-node": node });

test("a terminal works through a gateway", async () => {
  await signIn("default", "user");
  await open(`sandboxes/${(await create("node-1")).sandboxID}`);
  await button("Open a shell").click();
  await inShell("echo through $((6 * 7))", "through 42");
});

test("runs, builds, ids and holdings are found in PostgreSQL too", async () => {
  const { sandboxID } = await create("node-1");
  await api("POST", `/aenv/v1/sandboxes/${sandboxID}/checkpoints`, {});
  await api("POST", "/aenv/v1/builds", { name: "broken",
    memory_mib: 256, dockerfile: "FROM tiny\nCOPY --from=tiny /absent /" });
  await open("runs");
  await shows("tr", /one\s*2\s*0\s*none/);
  await open("templates");
  await shows("tr", /broken\s*failed/);
  const holdings: { kind: string; bytes: number }[] = await api("GET", "/aenv/v1/store/holdings");
  assert.deepEqual(holdings.filter((it) => it.bytes > 0).map((it) => it.kind).toSorted(), ["run", "template", "tree"]);
  const swept = await api("DELETE", "/aenv/v1/runs/one?checkpoints=true");
  assert.deepEqual(swept, { done: 2, failed: {}, checkpoints: 1 });
  await open(`ended?id=${sandboxID.slice(0, 6)}`);
  await shows("td", sandboxID);
  assert.equal(await page.locator("tbody tr").count(), 1);
});

test("a key that may read the nodes' figures sees which node has starts waiting for memory", async () => {
  await page.getByRole("link", { name: "Nodes" }).click();
  await api("PUT", "/aenv/v1/nodes/node-1/drain");
  await shows("tr", /node-1\s*ready, drained/);
  await shows("tr", /node-0\s*ready\s*0/);
  assert.equal(await page.locator("tr", { hasText: "node-0" }).locator(".short").count(), 0);

  for (let n = 0; n < 16; n++) create("node-0").catch(() => {});
  await shows("tr", /node-0.*starts waiting/s);
  await photograph("nodes");
  await page.getByRole("link", { name: "node-0" }).click();
  await shows("h1", "node-0");
  await shows(".short", "starts waiting");
  await shows("dd", "free");
  await photograph("short-node");
});
