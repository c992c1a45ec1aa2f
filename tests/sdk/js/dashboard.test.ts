// `crates/aenv/tests/e2e/dashboard.rs` starts the server, and makes what is looked at here.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Sandbox } from "e2b";
import { inShell, open, page, photograph, shows } from "./browser.ts";

const { E2B_API_URL, E2B_API_KEY, MARKUP, MARKED, BEST } = process.env;
assert(E2B_API_URL && E2B_API_KEY && MARKUP && MARKED && BEST);

test("it shows nothing without a key", async () => {
  await page.goto(`${E2B_API_URL}/dashboard`);
  await page.getByLabel("API key").fill("wrong");
  await page.keyboard.press("Enter");
  await page.getByRole("alert").waitFor();
  assert.equal(await page.locator("table").count(), 0);
  await page.getByLabel("API key").fill(E2B_API_KEY);
  await page.keyboard.press("Enter");
  await shows("#caller", "default · admin");
});

test("ten thousand sandboxes are paged and filtered at once", async () => {
  await shows("td", BEST);
  await photograph("sandboxes");
  const began = performance.now();
  await page.getByRole("button", { name: "Next" }).click();
  await shows("td", "00000000000000000150");
  assert.equal(await page.locator("tbody tr").count(), 100);
  await page.getByLabel("Metadata").fill("kind=marked");
  await page.keyboard.press("Enter");
  await shows("td", MARKED);
  const took = performance.now() - began;
  console.log(`a page and a filter took ${Math.round(took)} ms`);
  assert(took < 10_000);
  assert.equal(await page.locator("tbody tr").count(), 1);
  await shows(".label", `${MARKUP}=${MARKUP}`);
});

test("markup stays text in the tree, the log and the terminal", async () => {
  await page.getByRole("link", { name: MARKED }).click();
  await shows("svg text", MARKUP.slice(0, 20));
  await shows(".log", MARKUP);
  await page.getByRole("button", { name: "Open a shell" }).click();
  await shows(".screen", "#");
  await inShell("cat /page.html", MARKUP);
  await inShell(
    String.raw`clear; printf 'abcdef\033[3D\033[K\033[31m%s\033[0m\n' $((6 * 7))`,
    /^abc42 /,
  );
  await shows(".screen .c1", "42");
});

test("a guest's file does not run in the dashboard's origin", async () => {
  const url = await (await Sandbox.connect(MARKED)).downloadUrl("/page.html");
  const reply = await page.request.get(`${E2B_API_URL}/files${new URL(url).search}`);
  assert.equal(await reply.text(), `${MARKUP}\n`);
  assert.equal(reply.headers()["content-security-policy"], "sandbox");
});

test("a tree is drawn with a mark for each member", async () => {
  await open(`sandboxes/${BEST}`);
  await shows("svg .chosen", BEST);
  assert.deepEqual(
    [await page.locator("svg rect").count(), await page.locator("svg circle").count()],
    [4, 5],
  );
  await page.getByRole("button", { name: "Open a shell" }).click();
  await shows(".screen", "#");
  await inShell("cat /notes", "step 3");
  await inShell("free -m; ls /", "Mem:");
  await photograph("sandbox");
});

test("templates, builds and the node are shown", async () => {
  await open("templates");
  await page.getByRole("link", { name: "tiny" }).click();
  await shows("td", "ready");
  await page.locator("td a").click();
  await page.locator(".log").waitFor();
  await photograph("templates");
  await open("nodes");
  await shows("td", / MiB of /);
  await page.getByRole("img", { name: "fork" }).waitFor();
  await photograph("nodes");
});
