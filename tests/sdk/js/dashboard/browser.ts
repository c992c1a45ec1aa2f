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
page.on("console", (message) => {
  if (/Content Security Policy|Trusted/.test(message.text())) trouble.push(message.text());
});
page.on("request", (request) => {
  if (
    !request
      .url()
      .replace(/^blob:/, "")
      .startsWith(E2B_API_URL)
  )
    trouble.push(`it asked for ${request.url()}`);
});
afterEach(async () => {
  assert.deepEqual(trouble, []);
  assert.equal(await page.locator("main img, main script").count(), 0);
});

export const open = (view: string) => page.goto(`${E2B_API_URL}/dashboard/#/${view}`);
export const shows = (selector: string, hasText: string | RegExp) =>
  page.locator(selector, { hasText }).first().waitFor();
export const card = (name: string) => `section[aria-label="${name}"]`;
export const button = (name: string) => page.getByRole("button", { name, exact: true });

/** A value that the Rust side of the test has made. */
export const given = (name: string): string =>
  process.env[name] ?? assert.fail(`${name} is not set`);

export async function api(method: string, path: string, body?: object, headers = {}) {
  const own = { "x-api-key": given("E2B_API_KEY"), "content-type": "application/json", ...headers };
  const reply = await fetch(E2B_API_URL + path, {
    method,
    headers: own,
    body: JSON.stringify(body),
  });
  const text = await reply.text();
  assert(reply.ok, `${method} ${path}: ${text}`);
  return JSON.parse(text || "null");
}

export async function signIn(team = "default", role = "admin"): Promise<void> {
  const { key } = await api("POST", "/aenv/v1/keys", { team, role });
  await open("sandboxes");
  await page.locator("header").waitFor();
  if (await button("Sign out").count()) await button("Sign out").click();
  await page.getByLabel("API key").fill(key);
  await page.keyboard.press("Enter");
  await shows("#caller", `${team} · ${role}`);
}

/** Checks that the page fits a phone, and takes a picture at both widths if that is asked for. */
export async function photograph(name: string): Promise<void> {
  for (const width of [390, 1280]) {
    await page.setViewportSize({ width, height: 800 });
    await page.waitForFunction(`document.documentElement.scrollWidth <= ${width}`);
    if (AENV_SCREENSHOTS) {
      const clip = { x: 0, y: 0, width, height: 1700 };
      await page.screenshot({
        path: `${AENV_SCREENSHOTS}/${name}-${width}.png`,
        fullPage: true,
        clip,
      });
    }
  }
}

export async function inShell(line: string, expected: string | RegExp): Promise<void> {
  await page.keyboard.type(`${line}\n`);
  await shows(".xterm-rows", expected);
}
