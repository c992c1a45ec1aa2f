//! A host's disk that fills.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_client::{Command, Method, StatusCode};
use aenv_harness::storage::SmallDisk;
use aenv_harness::{Image, Layer, eventually};
use aenv_types::MIB;
use serde_json::json;

use super::*;
use crate::builds::{build, request};
use crate::recovery::started;
use crate::replies::AsJson;
use crate::rewards::disturbed;

const RESERVE: u64 = 64 * MIB;
const FILL: &str = "dd if=/dev/zero of=/all bs=1M oflag=direct";

async fn small_server() -> (Server, SmallDisk) {
    let (disk, flags) = (SmallDisk::new(640), ["--reserve=64M", "--pool-memory=0"]);
    (Server::in_dir(&disk.path().join("data"), Seed::Tiny, &flags).await, disk)
}

/// Fails the test if `work` takes more than a few writes' worth of the reserve.
async fn within_reserve<T>(disk: &SmallDisk, work: impl Future<Output = T>) -> T {
    let is_done = AtomicBool::new(false);
    let watch = async {
        while !is_done.load(Ordering::Relaxed) {
            assert!(disk.free() > RESERVE - 16 * MIB, "only {} MiB are free", disk.free() / MIB);
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::join!(watch, async { (work.await, is_done.store(true, Ordering::Relaxed)).0 }).1
}

#[tokio::test]
async fn a_guest_that_fills_the_disk_is_held_and_then_ended_and_its_neighbour_notices_nothing() {
    let (server, disk) = small_server().await;
    let (greedy, neighbour) = (server.sandbox().await, server.sandbox().await);

    within_reserve(&disk, async {
        let filling = greedy.start(&Command::shell(FILL)).await.unwrap();
        eventually("the disk is at its reserve", async || disk.free() < RESERVE).await;
        let files = Files::write(&neighbour).await;
        files.check(&neighbour).await;
        assert_eq!(greedy.info().await.json().unwrap()["state"], "running");

        assert_says(&filling.wait().await.unwrap_err().message(), "ran out of disk space");
        let end = server.end_of(greedy.id()).await.json().unwrap();
        assert_eq!((&end["cause"], &end["fault"]), (&json!("out_of_disk"), &json!("agent")));
        assert_eq!(disturbed(&server, &greedy).await, []);
        files.check(&neighbour).await;
    })
    .await;
    eventually("its space is free again", async || disk.free() > 4 * RESERVE).await;
}

#[tokio::test]
async fn a_held_guest_can_be_deleted_at_once_and_one_that_gets_room_loses_no_write() {
    let (server, disk) = small_server().await;
    let (doomed, patient) = (server.sandbox().await, server.sandbox().await);
    let vmm = crate::vmm(&server, &doomed).await.pid;
    let _filling = started(&doomed, &format!("echo; sleep 1; {FILL}")).await;
    disk.leave_free(0);
    let write = "head -c 9000000 /dev/urandom | tee /kept | md5sum; sync /kept";
    let mut writing = std::pin::pin!(patient.sh(write));
    tokio::time::timeout(Duration::from_secs(4), &mut writing).await.unwrap_err();

    doomed.kill().await.unwrap();
    eventually("its VMM has ended", async || !aenv_harness::runs(vmm)).await;
    disk.leave_free(u64::MAX);

    let sum = writing.await;
    assert_eq!(patient.sh("echo 3 > /proc/sys/vm/drop_caches; md5sum < /kept").await, sum);
}

#[tokio::test]
async fn a_full_disk_refuses_new_work_and_lets_sandboxes_be_deleted_time_out_and_outlive_a_stop() {
    let (mut server, disk) = small_server().await;
    let (kept, deleted, timed) =
        (server.sandbox().await, server.sandbox().await, server.sandbox().await);
    let files = Files::write(&kept).await;
    let snapshot = deleted.snapshot(None).await.unwrap();

    disk.leave_free(0);
    assert_says(&server.create("tiny", json!({})).await.unwrap_err().message(), "nearly full");
    assert_says(&kept.pause().await.unwrap_err().message(), "nearly full");
    deleted.kill().await.unwrap();
    disk.leave_free(0);
    server.delete_template(&snapshot).await.unwrap();
    disk.leave_free(0);
    timed.set_timeout(1).await.unwrap();
    eventually("it has timed out", async || timed.info().await.is_err()).await;
    disk.leave_free(0);
    server.stop();
    server.restart().await;
    assert_eq!(kept.info().await.json().unwrap()["state"], "running");

    server.collect().await.unwrap();
    // The reserve is what lets a sandbox be paused.
    disk.leave_free(RESERVE - 4 * MIB);
    let refused = kept.snapshot(None).await.unwrap_err();
    assert_eq!(refused.status(), Some(StatusCode::TOO_MANY_REQUESTS), "{refused:?}");
    aenv(&server, &["pause", kept.id(), "--wait", "synced"]);
    assert_says(&kept.resume().await.unwrap_err().message(), "nearly full");

    disk.leave_free(u64::MAX);
    kept.resume().await.unwrap();
    files.check(&kept).await;
    aenv(&server, &["verify"]);
}

#[tokio::test]
async fn pulls_and_builds_stop_at_the_reserve() {
    let (server, disk) = small_server().await;
    disk.leave_free(RESERVE + 100 * MIB);
    let before = disk.free();
    let large = Image::of([Layer::default().file("large", 0o644, vec![1; 200 << 20])]);

    within_reserve(&disk, async {
        assert_says(
            &server.pull_image(&large, "large").await.unwrap_err().message(),
            "nearly full",
        );
        eventually("the pull has left nothing", async || disk.free() > before - 8 * MIB).await;
        let (built, _) = build(&server, &request("app", &format!("FROM tiny\nRUN {FILL}"))).await;
        assert_says(&built.unwrap_err().message, "the host ran out of disk space");
    })
    .await;
}

#[tokio::test]
async fn writes_to_a_volume_wait_at_the_reserve_and_end_their_sandbox_if_no_room_comes() {
    let (small, dir) = (SmallDisk::new(128), aenv_harness::storage::scratch("server-"));
    let volumes = format!("--volumes={}", small.path().display());
    let server = Server::in_dir(dir.path(), Seed::Tiny, &["--reserve=64M", &volumes]).await;
    server.request(Method::POST, "/volumes", Some(&json!({"name": "v"}))).await.unwrap();
    let mounts = json!({"volumeMounts": [{"name": "v", "path": "/v"}]});
    let (greedy, neighbour) =
        (server.sandbox_with(mounts.clone()).await, server.sandbox_with(mounts).await);

    within_reserve(&small, async {
        let filling =
            greedy.start(&Command::shell("dd if=/dev/zero of=/v/all bs=1M")).await.unwrap();
        eventually("the disk is at its reserve", async || small.free() < RESERVE).await;
        assert_eq!(neighbour.sh("echo little > /v/small; cat /v/small").await, "little");
        assert_says(&filling.wait().await.unwrap_err().message(), "wrote to a volume");
    })
    .await;

    small.leave_free(0);
    let mut writing = std::pin::pin!(neighbour.sh("echo late > /v/other; cat /v/other"));
    tokio::time::timeout(Duration::from_secs(3), &mut writing).await.unwrap_err();
    small.leave_free(u64::MAX);
    assert_eq!(writing.await, "late");
}
