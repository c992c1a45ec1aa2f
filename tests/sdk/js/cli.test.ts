// E2B's own command line, which bundles an older SDK.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { after, test } from "node:test";
import "./support.ts";

function attempt(words: string[], input = "") {
  return spawnSync("e2b", words, { input, encoding: "utf8", timeout: 120_000 });
}

function e2b(...words: string[]): string {
  const { status, stdout, stderr } = attempt(words);
  assert.equal(status, 0, `e2b ${words.join(" ")}:\n${stdout}${stderr}`);
  return stdout;
}

function listed(state: string): string[] {
  const list = JSON.parse(e2b("sandbox", "list", "--state", state, "--format", "json"));
  return list.map((info: { sandboxId: string }) => info.sandboxId);
}

const created = e2b("sandbox", "create", "tiny", "--detach", "--timeout", "3600");
const [id] = listed("running");
after(() => attempt(["sandbox", "kill", id]));

test("create prints the id of a sandbox that info describes", () => {
  assert(created.includes(id));
  assert.equal(JSON.parse(e2b("sandbox", "info", id, "--format", "json")).name, "tiny");
});

test("exec passes stdin, both outputs and the exit code, and is logged", () => {
  const result = attempt(["sandbox", "exec", id, "cat; echo marker >&2; exit 3"], "piped");
  assert.deepEqual([result.stdout, result.status], ["piped", 3]);
  assert.match(result.stderr, /^marker$/m);
  assert.match(e2b("sandbox", "logs", id), /echo marker/);
});

test("metrics and templates are shown", () => {
  assert.match(e2b("sandbox", "metrics", id, "--format", "json"), /"cpuCount": ?1/);
  assert.match(e2b("template", "list"), /tiny/);
});

test("a snapshot is made, listed and deleted", () => {
  e2b("sandbox", "snapshot", "create", id, "--name", "saved");
  assert.match(e2b("sandbox", "snapshot", "list", id), /default\/saved:default/);
  assert.match(e2b("sandbox", "snapshot", "delete", "saved"), /deleted/i);
});

test("a sandbox is paused, resumed and killed", () => {
  e2b("sandbox", "pause", id);
  assert.deepEqual(listed("paused"), [id]);
  e2b("sandbox", "resume", id);
  assert.equal(e2b("sandbox", "exec", id, "echo resumed"), "resumed\n");
  e2b("sandbox", "kill", id);
  assert.deepEqual(listed("running,paused"), []);
});
