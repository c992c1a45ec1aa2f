// Starting, listing, pausing and ending sandboxes.

import assert from "node:assert/strict";
import { test } from "node:test";
import {
  AuthenticationError,
  Sandbox,
  type SandboxListOpts,
  SandboxNotFoundError,
  SandboxNotRunningError,
  Secret,
  SecretNotFoundError,
} from "e2b";
import { create, eventually, sh } from "./support.ts";

const BOOT_ID = "cat /proc/sys/kernel/random/boot_id";

async function pages(options: SandboxListOpts): Promise<string[][]> {
  const paginator = Sandbox.list(options);
  const found = [];
  while (paginator.hasNext) found.push((await paginator.nextItems()).map((info) => info.sandboxId));
  return found;
}

test("lists are filtered, ordered and paged", async (t) => {
  const metadata = { suite: "lists" };
  const awkward = { "a b&c": "d=e%20+é" };
  const a = (await create(t, { metadata })).sandboxId;
  const b = (await create(t, { metadata: { ...metadata, ...awkward } })).sandboxId;
  const c = (await create(t, { metadata })).sandboxId;
  await Sandbox.pause(c);
  const { startedAt, metadata: stored } = await Sandbox.getInfo(b);

  assert.deepEqual(stored, { ...metadata, ...awkward });
  assert.deepEqual(await pages({ query: { metadata }, limit: 2 }), [[c, b], [a]]);
  assert.deepEqual(await pages({ query: { metadata }, limit: 2, order: "asc" }), [[a, b], [c]]);
  assert.deepEqual(await pages({ query: { metadata: awkward } }), [[b]]);
  assert.deepEqual(await pages({ query: { state: ["paused"], template: "base" } }), [[c]]);
  assert.deepEqual(await pages({ query: { startedAfter: startedAt } }), [[c, b]]);
});

test("a sandbox that pauses on timeout wakes on traffic", async (t) => {
  const lifecycle = { onTimeout: "pause", autoResume: true } as const;
  const sandbox = await create(t, { lifecycle, envs: { GREETING: "awake" } });
  assert.deepEqual((await sandbox.getInfo()).lifecycle, lifecycle);
  await sandbox.setTimeout(1000);
  await eventually(async () => (await sandbox.getInfo()).state === "paused");
  assert.equal(await sh(sandbox, 'echo "$GREETING"'), "awake");
});

test("a disk-only pause keeps files and boots again", async (t) => {
  const sandbox = await create(t);
  const boot = await sh(sandbox, `${BOOT_ID} | tee ~/boot`);
  await sandbox.pause({ mode: "filesystem" });
  await sandbox.connect();
  assert.equal(await sh(sandbox, "cat ~/boot"), boot);
  assert.notEqual(await sh(sandbox, BOOT_ID), boot);
});

test("a named snapshot is listed and deleted", async (t) => {
  const sandbox = await create(t);
  const snapshot = await sandbox.createSnapshot({ name: "named", mode: "filesystem" });
  assert.deepEqual(await sandbox.listSnapshots().nextItems(), [snapshot]);
  assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true);
  await assert.rejects(Sandbox.create("named"), /named/);
});

test("creates with one idempotency key make one sandbox", async (t) => {
  const made = await Promise.all([1, 2].map(() => create(t, { idempotencyKey: "once" })));
  assert.deepEqual(await pages({}), [[made[0].sandboxId]]);
  assert.equal(made[1].sandboxId, made[0].sandboxId);
});

test("a killed sandbox gives typed errors", async (t) => {
  const sandbox = await create(t);
  assert.deepEqual([await sandbox.kill(), await sandbox.kill()], [true, false]);
  assert.equal(await sandbox.isRunning(), false);
  await assert.rejects(sandbox.commands.run("true"), SandboxNotRunningError);
  await assert.rejects(sandbox.files.read("/etc/hostname"), SandboxNotRunningError);
  await assert.rejects(sandbox.getInfo(), SandboxNotFoundError);
  await assert.rejects(sandbox.connect(), SandboxNotFoundError);
});

test("a refused create names the cause and leaves nothing", async () => {
  const cloud = Secret.iamToken({ audience: "example.test", tokenType: "JWT-SVID" });
  const network = { egressProxy: { address: "proxy.test:1080" } };
  await assert.rejects(Sandbox.create({ mcp: { duckduckgo: {} } }), /`mcp` is not supported/);
  await assert.rejects(Sandbox.create({ iam: { tokens: { cloud } } }), /`iam` is not supported/);
  await assert.rejects(Sandbox.create({ network }), /`egressProxy` is not supported/);
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), AuthenticationError);
  assert.deepEqual(await pages({}), [[]]);
});

test("a secret is made, updated, listed and destroyed", async () => {
  const made = await Secret.create("token", "first", { metadata: { team: "a" } });
  assert.equal((await Secret.update("token", "second")).version, made.version + 1);
  const [listed] = await Secret.list().nextItems();
  assert.deepEqual([listed.secretId, listed.metadata], [made.secretId, { team: "a" }]);
  assert.equal(await Secret.destroy("token"), true);
  await assert.rejects(Secret.getInfo("token"), SecretNotFoundError);
});
