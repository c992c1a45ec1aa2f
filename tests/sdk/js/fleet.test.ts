// The dashboard on a gateway. `node-0` is drained, and `node-1` runs one sandbox.

import assert from "node:assert/strict";
import { test } from "node:test";
import { inShell, open, page, photograph, shows } from "./browser.ts";

const { E2B_API_KEY, SANDBOX } = process.env;
assert(E2B_API_KEY && SANDBOX);

test("nodes are listed, and each has its own page", async () => {
  await open("nodes");
  await page.getByLabel("API key").fill(E2B_API_KEY);
  await page.keyboard.press("Enter");
  await shows("tr", /node-0.*drained/);
  await shows("tr", /node-1.*ready.* of /);
  await photograph("fleet");
  for (const guests of [0, 1]) {
    await open("nodes");
    await page.getByRole("link", { name: `node-${guests}` }).click();
    await shows("tr", `Sandboxes with a VMM${guests}`);
    assert.doesNotMatch(await page.locator("main").innerText(), /NaN|undefined/);
  }
});

test("a terminal reaches a sandbox on its node", async () => {
  await open(`sandboxes/${SANDBOX}`);
  await page.getByRole("button", { name: "Open a shell" }).click();
  await shows(".screen", "#");
  await inShell("echo $((6 * 7))x", "42x");
});
