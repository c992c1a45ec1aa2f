import assert from "node:assert/strict";
import { test } from "node:test";
import { Sandbox, Template } from "e2b";

test("a Dockerfile builds, and its files go to a signed URL", async () => {
  const template = Template({ fileContextPath: import.meta.dirname }).fromDockerfile(
    "FROM ubuntu:22.04\nWORKDIR /app\nCOPY package.json .\nRUN wc -l < package.json > lines",
  );
  const built = await Template.build(template, "app:v1", { cpuCount: 1, memoryMB: 256 });
  const sandbox = await Sandbox.create(`app:${built.buildId}`);
  const result = await sandbox.commands.run("whoami; test $(cat lines) -gt 5");
  assert.equal(result.stdout, "user\n");
  await sandbox.kill();
});
