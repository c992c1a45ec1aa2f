// Starting from `IMAGE`. `crates/aenv/tests/e2e/from_image` sets up its registry and login.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Sandbox } from "e2b";
import { create } from "./support.ts";

const image = process.env.IMAGE;
assert(image, "IMAGE is not set");

test("an image is named in the template's place or in the metadata", async (t) => {
  for (const options of [{ template: image }, { metadata: { "aenv.image": image } }]) {
    assert.equal(await (await create(t, options)).files.read("/version"), "17");
  }
});

test("a missing image is named in the error", async () => {
  await assert.rejects(Sandbox.create(`${image}0`), /has no swe\/task-17:v20/);
});
