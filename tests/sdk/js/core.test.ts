// The main path, on `pulled`: an image from a registry, with neither bash nor `user`.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { FileNotFoundError, Sandbox, SandboxNotRunningError } from "e2b";
import { HOUR, create, forks, sh } from "./support.ts";

const template = "pulled";
const data = Uint8Array.from({ length: 300_000 }, (_, at) => (at * at) % 251);
// It prints a value that is only in its memory, each time it is given a line.
const REMEMBER = 'read -r value; while read -r file; do echo "$value" > "$file"; done';
const RECALL = "until [ -s /tmp/answer ]; do sleep 0.1; done; cat /tmp/answer";

const shared = await Sandbox.create(template, { timeoutMs: HOUR });
after(() => shared.kill());

test("a command gives both outputs and its exit code", async () => {
  const options = { envs: { WORD: "é $x" }, cwd: "/bin" };
  const command = shared.commands.run('echo "$WORD"; pwd >&2; exit 3', options);
  await assert.rejects(command, { stdout: "é $x\n", stderr: "/bin\n", exitCode: 3 });
});

test("a file is written, moved, listed, read and removed", async () => {
  await shared.files.write("/srv/new/a b", data.buffer);
  await shared.files.rename("/srv/new/a b", "/srv/new/c&d");
  const listed = (await shared.files.list("/srv/new")).map(({ name, size }) => [name, size]);
  assert.deepEqual(listed, [["c&d", data.length]]);
  assert.deepEqual(await shared.files.read("/srv/new/c&d", { format: "bytes" }), data);
  assert.deepEqual(await (await fetch(await shared.downloadUrl("/srv/new/c&d"))).bytes(), data);
  await shared.files.remove("/srv/new");
  await assert.rejects(shared.files.read("/srv/new/c&d"), FileNotFoundError);
});

test("memory and disk come through pause, snapshot and fork", async (t) => {
  const parent = await create(t, { template });
  await parent.files.write("/data", data.buffer);
  const options = { background: true, stdin: true, timeoutMs: 0 } as const;
  const command = await parent.commands.run(REMEMBER, options);
  await parent.commands.sendStdin(command.pid, "remembered\n");
  await command.disconnect();

  assert.deepEqual([await parent.pause(), await parent.pause()], [true, false]);
  assert.equal((await parent.getInfo()).state, "paused");
  const resumed = await Sandbox.connect(parent.sandboxId);
  const copy = await create(t, { template: (await resumed.createSnapshot()).snapshotId });
  const family = [resumed, copy, ...(await forks(t, resumed, 2))];

  for (const sandbox of family) {
    await sandbox.commands.sendStdin(command.pid, "/tmp/answer\n");
    assert.equal(await sh(sandbox, RECALL), "remembered");
    assert.deepEqual(await sandbox.files.read("/data", { format: "bytes" }), data);
    await sandbox.files.write("/data", sandbox.sandboxId);
  }
  for (const sandbox of family) {
    assert.equal(await sandbox.files.read("/data"), sandbox.sandboxId);
    assert.equal(`https://api.${sandbox.sandboxDomain}`, process.env.E2B_API_URL);
  }
});

test("a command whose sandbox is killed gives a typed error", async (t) => {
  const sandbox = await create(t, { template });
  const sleeper = await sandbox.commands.run("sleep 3600", { background: true, timeoutMs: 0 });
  await Promise.all([assert.rejects(sleeper.wait(), SandboxNotRunningError), sandbox.kill()]);
});
