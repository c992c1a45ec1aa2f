import assert from "node:assert/strict";
import { test } from "node:test";
import { Volume, VolumeNotFoundError, VolumePathNotFoundError } from "e2b";
import { create, sh } from "./support.ts";

test("a volume is shared between the SDK and a sandbox until it is destroyed", async (t) => {
  const volume = await Volume.create("data");
  await volume.writeFile("/in/given", "from outside", { force: true });
  const sandbox = await create(t, { volumeMounts: { "/mnt/data": volume } });
  await sh(sandbox, "cp /mnt/data/in/given /mnt/data/copied");
  await sandbox.kill();

  assert.equal(await volume.readFile("/copied"), "from outside");
  await volume.remove("/in");
  assert.deepEqual(
    (await volume.list("/")).map(({ name }) => name),
    ["copied"],
  );
  await assert.rejects(volume.readFile("/in/given"), VolumePathNotFoundError);
  assert.equal(await Volume.destroy(volume.volumeId), true);
  await assert.rejects(Volume.connect(volume.volumeId), VolumeNotFoundError);
});
