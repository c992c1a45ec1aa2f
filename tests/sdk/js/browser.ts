// A page in Chromium, on which every test fails that runs a guest's script or leaves the server.

import assert from "node:assert/strict";
import { after, afterEach } from "node:test";
import { chromium } from "playwright-core";

const { E2B_API_URL, AENV_SCREENSHOTS } = process.env;
assert(E2B_API_URL);

const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
export const page = await browser.newPage({ viewport: { width: 1280, height: 800 } });
page.setDefaultTimeout(60_000);
after(() => browser.close());

const trouble: string[] = [];
page.on("dialog", (dialog) => trouble.push(`a guest's script ran: ${dialog.message()}`));
page.on("pageerror", (error) => trouble.push(error.message));
page.on("request", (request) => {
  if (!request.url().startsWith(E2B_API_URL)) trouble.push(`it asked for ${request.url()}`);
});
afterEach(async () => {
  assert.deepEqual(trouble, []);
  assert.equal(await page.locator("main img, main script").count(), 0);
});

export const open = (view: string) => page.goto(`${E2B_API_URL}/dashboard/#/${view}`);
export const shows = (selector: string, hasText: string | RegExp) =>
  page.locator(selector, { hasText }).first().waitFor();

export async function photograph(name: string): Promise<void> {
  if (AENV_SCREENSHOTS) await page.screenshot({ path: `${AENV_SCREENSHOTS}/${name}.png` });
}

export async function inShell(line: string, expected: string | RegExp): Promise<void> {
  await page.keyboard.type(`${line}\n`);
  await shows(".screen", expected);
}
