// `crates/aenv/tests/e2e/dashboard.rs` starts the server, and makes what is looked at here.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Sandbox } from "e2b";
import {
  api,
  button,
  card,
  given,
  inShell,
  open,
  page,
  photograph,
  shows,
  signIn,
} from "./browser.ts";

const [MARKUP, MARKED, BEST, CRASHED] = ["MARKUP", "MARKED", "BEST", "CRASHED"].map(given);
const rows = page.locator("tbody tr");
const confirm = (name: string) => page.getByRole("dialog").getByRole("button", { name }).click();
const run = async (id: string, line: string) =>
  (await (await Sandbox.connect(id)).commands.run(line)).stdout;

const box = async (selector: string) =>
    (await page.locator(selector).boundingBox()) ?? assert.fail();

async function filter(name: string, text: string): Promise<void> {
  await page.getByLabel(name, { exact: true }).fill(text);
  await page.keyboard.press("Enter");
}

test("the server's own address leads to a form that shows nothing without a key", async () => {
  await page.goto(given("E2B_API_URL"));
  await page.getByLabel("API key").fill("wrong");
  await page.keyboard.press("Enter");
  await shows("[role=alert]", "the API key is wrong");
  assert.equal(await page.locator("table").count(), 0);
  await photograph("sign-in");
  await signIn();
});

test("a failed request does not sign anybody out", async () => {
  await page.route("**/aenv/v1/caller", (route) => route.abort(), { times: 1 });
  await page.reload();
  await shows("[role=alert]", "cannot be reached");
  await shows("td", BEST);
});

test("ten thousand sandboxes are paged, and a double click keeps the count", async () => {
  await photograph("sandboxes");
  await button("Next").dblclick();
  await shows(".bar", /Page [23]/);
  await rows.first().waitFor();
  const number = Number(/Page (\d)/.exec(await page.locator("main").innerText())?.[1]);
  await shows("td", `${100 * number - 50}`.padStart(20, "0"));
  assert.equal(await rows.count(), 100);
});

test("a filter is in the address, outlasts Back, and finds the start of an id", async () => {
  await filter("metadata", "kind=marked");
  await shows(".label", `${MARKUP}=${MARKUP}`);
  await page.getByRole("link", { name: MARKED }).click();
  await shows("h1", MARKED);
  await page.goBack();
  await page.reload();
  await shows("td", MARKED);
  assert.deepEqual(
    [await rows.count(), await page.getByLabel("metadata").inputValue()],
    [1, "kind=marked"],
  );

  await open("sandboxes");
  await shows("td", BEST);
  await filter("id", CRASHED.slice(0, 8));
  await page.getByRole("link", { name: "those that have ended" }).click();
  await shows("td", "crashed");
  assert.equal(await rows.count(), 1);
});

test("an ended sandbox shows its cause, and its commands with their codes and output", async () => {
  await open("ended");
  await shows("td", "killed");
  await photograph("ended");
  await page.getByLabel("cause").selectOption("crashed");
  await button("Filter").click();
  await page.getByRole("link", { name: CRASHED }).click();
  await shows("dd", "agent: what ran in the sandbox caused it");
  await shows(".commands li", /exit 3.*2 passed, 1 failed/s);
  await shows(".commands .stderr .c1", "AssertionError");
  assert.equal(await button("Delete").count(), 0);
  await photograph("ended-sandbox");
});

test("markup stays text in the tree, the commands and the terminal", async () => {
  await open(`sandboxes/${MARKED}`);
  await shows(".tree strong", MARKUP);
  await shows(".commands", MARKUP);
  await button("Open a shell").click();
  await inShell("cat /page.html", MARKUP);
});

test("a guest's file does not run in the dashboard's origin", async () => {
  const url = await (await Sandbox.connect(MARKED)).downloadUrl("/page.html");
  const reply = await page.request.get(`${given("E2B_API_URL")}/files${new URL(url).search}`);
  assert.equal(await reply.text(), `${MARKUP}\n`);
  assert.equal(reply.headers()["content-security-policy"], "sandbox");
});

test("a tall tree scrolls to the open sandbox, and has a plain fork below its original", async () => {
  const [{ sandbox: fork }] = await api("POST", `/sandboxes/${BEST}/fork`, { timeout: 600 });
  await open(`sandboxes/${fork.sandboxID}`);
  await shows(".tree li[aria-current=true]", `fork of ${BEST}`);
  const [tree, own] = [await box(".tree"), await box(".tree li[aria-current=true] a")];
  const original = await box(`.tree a[href$="${BEST}"]`);
  assert(own.y > tree.y && own.y + own.height < tree.y + tree.height);
  assert(await page.locator(".tree").evaluate((it) => it.scrollTop > 0));
  assert(own.y > original.y && own.x >= original.x);
  assert.deepEqual(
    [await page.locator(".tree rect").count(), await page.locator(".tree circle").count()],
    [12, 6],
  );
  await open(`sandboxes/${BEST}`);
  await button("Open a shell").click();
  await inShell("tail -3 /notes; free -m", "Mem:");
  await photograph("sandbox");
});

test("a sandbox is extended, checkpointed, rolled back, paused, resumed, forked and deleted", async () => {
  const { sandboxID: id } = await api("POST", "/sandboxes", { templateID: "tiny", timeout: 1200 });
  await open(`sandboxes/${id}`);
  await shows("dd", /^(19|20) min, and it is then deleted/);
  await button("Extend").click();
  await confirm("Extend");
  await shows("dd", /^(49|50) min/);

  await run(id, "echo before > /file");
  await button("Checkpoint").click();
  await page.getByLabel("Name").fill("good");
  await confirm("Checkpoint");
  await shows(".tree strong", "good");
  await run(id, "echo after > /file");
  await button("Roll back").click();
  await photograph("confirmation");
  await confirm("Cancel");
  assert.equal(await run(id, "cat /file"), "after\n");
  await button("Roll back").click();
  await confirm("Roll back");
  await page.getByRole("dialog").waitFor({ state: "detached" });
  assert.equal(await run(id, "cat /file"), "before\n");

  await button("Pause").click();
  await button("Resume").click();
  await confirm("Resume");
  await shows("dd", /^(29|30) min/);
  await button("Fork").first().click();
  await confirm("Fork");
  await shows(".tree li[aria-current=true]", `fork of ${id}`);
  await button("Delete").click();
  await confirm("Delete");
  await shows(".state", "killed");
  assert.equal((await api("GET", `/sandboxes/${id}`)).state, "running");
});

test("a key is offered only what it may do", async () => {
  await signIn("default", "read-only");
  await open(`sandboxes/${BEST}`);
  await shows(card("Commands"), "not shown commands");
  await shows(".tree", BEST);
  assert.deepEqual(await page.getByRole("button").allInnerTexts(), ["Sign out"]);
  await page.getByRole("link", { name: "Nodes" }).click();
  await shows(".gauge", / MiB of /);
  await page.getByRole("img", { name: "fork" }).waitFor();
  await photograph("node");

  await signIn("others", "user");
  assert.equal(await page.getByRole("link", { name: "Nodes" }).count(), 0);
  await signIn();
});

test("runs are listed with their leases, and one is deleted with its checkpoints", async () => {
  await api("PUT", "/aenv/v1/runs/search-7/lease", { seconds: 3600 });
  await open("runs");
  await shows("tr", /search-7\s*6\s*0\s*60 min/);
  await photograph("runs");
  await page.getByRole("link", { name: "search-7" }).click();
  await shows(card("Ended"), CRASHED);
  await photograph("run");
  await button("Delete all").click();
  await page.getByLabel("checkpoints too").check();
  await confirm("Delete all");
  await page.getByRole("dialog").waitFor({ state: "detached" });
  await shows(card("Ended"), BEST);
  assert.deepEqual(await api("GET", "/aenv/v1/runs"), []);
  assert.equal((await api("GET", "/aenv/v1/checkpoints")).length, 2);
});

test("a long log opens at its end in colour, follows it, and stays where the reader has put it", async () => {
  const gate = String.raw`seq 30000; printf '\033[31m%s\033[0m\n' red; for n in $(seq 600); do echo tick $n; sleep 0.5; done`;
  const dockerfile = `FROM tiny\nRUN ${gate}`;
  const { build } = await api("POST", "/aenv/v1/builds", {
    name: "long",
    dockerfile,
    memory_mib: 256,
  });
  const progress = () => api("GET", `/aenv/v1/builds/${build}`);
  while ((await progress()).length < 30_000) await page.waitForTimeout(200);
  await open(`builds/${build}`);
  await shows(".log .c1", /^red$/);
  const log = page.locator(".log");
  const grows = async () => {
    const before = await log.locator("div").count();
    await log
      .locator("div")
      .nth(before + 1)
      .waitFor({ state: "attached" });
  };
  await grows();
  assert(await log.evaluate((it) => it.scrollHeight - it.scrollTop - it.clientHeight < 20));
  assert(!(await log.innerText()).includes("[31m"));
  await log.evaluate((it) => it.scrollTo(0, 500));
  await grows();
  assert.equal(await log.evaluate((it) => it.scrollTop), 500);
  await button("Earlier lines").click();
  await shows(".log div", /^28500$/);

  await api("DELETE", `/aenv/v1/builds/${build}`);
  await shows("[role=alert]", "cancelled");
  await photograph("log");
  const [download] = await Promise.all([page.waitForEvent("download"), button("Download").click()]);
  const numbers = readFileSync(await download.path(), "utf8").match(/^\d+$/gm);
  assert.deepEqual(
    numbers?.map(Number),
    Array.from({ length: 30_000 }, (_, n) => n + 1),
  );
});

test("a template whose first build has failed is listed", async () => {
  await open("templates");
  await shows(`${card("Not built yet")} tr`, /long\s*failed/);
  await photograph("templates");
  await page.getByRole("link", { name: "tiny", exact: true }).click();
  await shows("td", "ready");
  await photograph("template");
  await open("builds");
  await shows("td", "cancelled");
  await photograph("builds");
});
