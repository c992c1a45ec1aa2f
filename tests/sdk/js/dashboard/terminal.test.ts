// A terminal on `base`, and a page that stays open while its server hangs and restarts.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { Sandbox } from "e2b";
import { button, card, given, inShell, open, page, photograph, shows, signIn } from "./browser.ts";

const sandbox = await Sandbox.create({ timeoutMs: 900_000 });
const server = Number(given("SERVER_PID"));

/** Sends the event that a browser sends for a paste. */
const paste = (text: string) =>
  page.evaluate(`{
    const clipboardData = new DataTransfer();
    clipboardData.setData("text/plain", ${JSON.stringify(text)});
    document.activeElement.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
  }`);

async function editedInNano(text: string): Promise<string> {
  await inShell("clear; rm -f pasted; nano pasted", "GNU nano");
  await paste(text);
  for (const key of ["Control+x", "y", "Enter"]) await page.keyboard.press(key);
  await page.locator(".xterm-rows", { hasText: "GNU nano" }).waitFor({ state: "detached" });
  await inShell("echo saved $((6 * 7))", "saved 42");
  return sandbox.files.read("pasted");
}

test("six lines and fifty kilobytes are pasted into nano whole", async () => {
  await signIn();
  await open(`sandboxes/${sandbox.sandboxId}`);
  await button("Open a shell").click();
  await shows(".xterm-rows", "user@");
  const short = "one\n  twö\n\tthree\n四\nfive 🙂\nsix\n";
  assert.equal(await editedInNano(short), short);
  const long = Array.from({ length: 1000 }, (_, n) => `${n} é ${"x".repeat(45)}\n`).join("");
  assert.equal(await editedInNano(long), long);
});

test("colours, keys and the window's size are right", async () => {
  await inShell(String.raw`clear; printf '\033[38;2;1;200;3m%s\033[0m\n' $((7 * 7))`, "49");
  const green = page.locator(".xterm-rows span", { hasText: "49" });
  assert.equal(await green.evaluate((it) => getComputedStyle(it).color), "rgb(1, 200, 3)");

  await inShell("clear; stty raw; echo now$((0)); head -c 11 | od -An -c; stty sane", "now0");
  for (const key of ["F5", "Control+ArrowLeft"]) await page.keyboard.press(key);
  await shows(".xterm-rows", /033\s+\[\s+1\s+5\s+~\s+033\s+\[\s+1\s+;\s+5\s+D/);

  await inShell("clear; while sleep 0.2; do echo columns $(tput cols) .; done", /columns 1\d\d \./);
  await page.setViewportSize({ width: 600, height: 800 });
  await shows(".xterm-rows", /columns [67]\d \./);
  await page.keyboard.press("Control+c");
  await page.setViewportSize({ width: 1280, height: 800 });
});

test("keys that a failed request had are held, with all that follow, until the user decides", async () => {
  await inShell("clear; echo idle $((1 + 1))", "idle 2");
  await page.locator(".unsent").waitFor({ state: "detached" });
  await page.route("**/SendInput", (route) => route.abort(), { times: 1 });
  await page.keyboard.type("echo touch harm$((1))\n");
  await shows(".unsent", /22 bytes of input are held.*echo touch harm/);
  await photograph("held-input");
  await button("Send them").click();
  await shows(".xterm-rows", "touch harm1");
  assert.equal(await sandbox.files.exists("harm1"), false);
});

test("a server that hangs is said to, until it goes on", async () => {
  process.kill(server, "SIGSTOP");
  await shows("[role=alert]", /Not updated since .*not answering/).finally(() =>
    process.kill(server, "SIGCONT"),
  );
  await page.locator(".stale").first().waitFor({ state: "detached" });
});

test("the page and its shell outlast a restart of the server, and input waits for it", async () => {
  await inShell("clear; kept=$((9 * 9)); echo set $kept", "set 81");
  await page.locator(".unsent").waitFor({ state: "detached" });
  process.kill(server, "SIGKILL");
  await shows(`${card("Terminal")} [role=alert]`, "Reconnecting");
  await page.keyboard.type("echo still $kept\n");
  await shows(".unsent", "17 bytes of input are waiting");
  await shows("[role=alert]", "Not updated since");
  await photograph("server-away");

  writeFileSync(given("RESTART_FILE"), "");
  await shows(".xterm-rows", "still 81");
  await shows(card("Disturbances"), "server_away");
  await page.getByRole("alert").first().waitFor({ state: "detached" });
  await inShell("exit", "logout");
  await button("Open a shell").waitFor();
});
