// The server is the one that the E2B_* variables name; `crates/aenv/tests/e2e/sdk.rs` starts it.

import assert from "node:assert/strict";
import type { TestContext } from "node:test";
import { setTimeout } from "node:timers/promises";
import { Sandbox, type SandboxOpts } from "e2b";

assert(process.env.E2B_API_URL, "E2B_API_URL is not set, and the SDK's default is E2B's cloud");

export const HOUR = 3_600_000;
// Long, because a failure costs it once and an emulated guest on a busy host is very slow.
const LIMIT = 120_000;

/** A sandbox that ends with the test. */
export async function create(t: TestContext, options: SandboxOpts = {}): Promise<Sandbox> {
  const sandbox = await Sandbox.create({ timeoutMs: HOUR, ...options });
  t.after(() => sandbox.kill());
  return sandbox;
}

export async function forks(t: TestContext, parent: Sandbox, count: number): Promise<Sandbox[]> {
  return (await parent.fork({ count })).map((child) => {
    if (child instanceof Error) throw child;
    t.after(() => child.kill());
    return child;
  });
}

export async function sh(sandbox: Sandbox, script: string): Promise<string> {
  return (await sandbox.commands.run(script)).stdout.trimEnd();
}

export async function eventually(holds: () => boolean | Promise<boolean>): Promise<void> {
  const deadline = Date.now() + LIMIT;
  while (!(await holds())) {
    assert(Date.now() < deadline, `gave up waiting for ${holds.toString()}`);
    await setTimeout(100);
  }
}
