// Commands, terminals, files and git inside one sandbox.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { type FilesystemEvent, FilesystemEventType, Sandbox, TimeoutError } from "e2b";
import { HOUR, eventually, sh } from "./support.ts";

const sandbox = await Sandbox.create({ timeoutMs: HOUR });
after(() => sandbox.kill());

test("streamed input arrives in order", async () => {
  const lines = Array.from({ length: 50 }, (_, n) => `${n}\n`);
  const command = await sandbox.commands.run("cat", { background: true, stdin: true });
  const input = sandbox.commands.streamInput(command.pid);
  for (const line of lines) await input.send(line);
  await input.close();
  await sandbox.commands.closeStdin(command.pid);
  assert.equal((await command.wait()).stdout, lines.join(""));
});

test("a command ends at its deadline", async () => {
  await assert.rejects(sandbox.commands.run("sleep 3600", { timeoutMs: 1000 }), TimeoutError);
  await eventually(async () => (await sandbox.commands.list()).length === 0);
});

test("a terminal takes keys and a new size", async () => {
  const screen: Uint8Array[] = [];
  const onData = (data: Uint8Array) => void screen.push(data);
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData });
  await sandbox.pty.resize(terminal.pid, { cols: 117, rows: 31 });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  assert.equal((await terminal.wait()).exitCode, 0);
  assert.match(Buffer.concat(screen).toString(), /31 117/);
});

test("a batch of files lands in its directories", async () => {
  const paths = ["batch/a", "batch/deep/é b"];
  await sandbox.files.write(paths.map((path) => ({ path, data: path })));
  assert.deepEqual(await Promise.all(paths.map((path) => sandbox.files.read(path))), paths);
});

test("a stream keeps its bytes and metadata through gzip", async () => {
  const text = "compressible ".repeat(20_000);
  const metadata = { origin: "test" };
  await sandbox.files.write("packed", new Blob([text]).stream(), { gzip: true, metadata });
  const stream = await sandbox.files.read("packed", { format: "stream", gzip: true });
  assert.equal(await new Response(stream).text(), text);
  assert.deepEqual((await sandbox.files.getInfo("packed")).metadata, metadata);
});

test("a signed URL gives one operation on one file for a time", async () => {
  const body = new FormData();
  body.append("file", new Blob(["uploaded"]));
  const upload = await sandbox.uploadUrl("/tmp/signed", { useSignatureExpiration: 600 });
  assert.equal((await fetch(upload, { method: "POST", body })).status, 200);
  assert.equal(await (await fetch(await sandbox.downloadUrl("/tmp/signed"))).text(), "uploaded");
  assert.equal((await fetch(upload)).status, 401);
  const expired = await sandbox.downloadUrl("/tmp/signed", { useSignatureExpiration: -60 });
  assert.equal((await fetch(expired)).status, 401);
});

test("a watcher reports what happens below a directory", async () => {
  const events: FilesystemEvent[] = [];
  await sandbox.files.makeDir("watched/deep");
  const onEvent = (event: FilesystemEvent) => void events.push(event);
  const watcher = await sandbox.files.watchDir("watched", onEvent, { recursive: true });
  await sandbox.files.write("watched/deep/file", "text");
  await eventually(() => events.length > 0);
  await watcher.stop();
  assert.deepEqual([events[0].name, events[0].type], ["deep/file", FilesystemEventType.CREATE]);
});

test("the git helpers make a commit", async () => {
  await sandbox.git.init("/tmp/work", { initialBranch: "main" });
  await sandbox.files.write("/tmp/work/README", "hello");
  await sandbox.git.add("/tmp/work");
  assert.equal((await sandbox.git.status("/tmp/work")).stagedCount, 1);
  await sandbox.git.commit("/tmp/work", "First", { authorName: "A", authorEmail: "a@a.test" });
  assert.equal(await sh(sandbox, "git -C /tmp/work log --format='%an %s'"), "A First");
});

test("metrics describe the guest", async () => {
  await eventually(async () => (await sandbox.getMetrics()).length > 0);
  const [{ cpuCount, memUsed, memTotal, diskUsed, diskTotal }] = await sandbox.getMetrics();
  assert.equal(cpuCount, 1);
  assert(0 < memUsed && memUsed < memTotal && 0 < diskUsed && diskUsed < diskTotal);
});
