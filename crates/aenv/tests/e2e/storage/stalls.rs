//! A guest whose disk waits for a store that does not answer. The lab runs this on Firecracker too.

use std::io::Read;

use aenv_client::{Command, Event};
use aenv_harness::{Image, Layer, Registry, eventually};
use serde_json::json;

use super::*;

/// 12 MiB in blocks of 4 KiB that each begin with `far away`. The rest does not compress, or the
/// first read would fetch the whole file.
fn far_file() -> Vec<u8> {
    let mut file = Vec::new();
    fs::File::open("/dev/urandom").unwrap().take(12 << 20).read_to_end(&mut file).unwrap();
    file.chunks_mut(4096).for_each(|block| block[..8].copy_from_slice(b"far away"));
    file
}

#[tokio::test]
async fn a_read_that_waits_freezes_no_command_and_survives_a_pause() {
    let mut registry = Registry::start().await;
    let (name, contents) = ("127.0.0.1:5000/lazy", far_file());
    let maker = Server::start().await;
    let image = Image::tiny().and(Layer::default().file("far", 0o644, contents));
    maker.pull_image(&image, "lazy").await.unwrap();
    aenv(&maker, &["push", "lazy", name]);
    drop(maker);

    let server = Server::start().await;
    aenv(&server, &["pull", name, "--name", "lazy", "--memory", "192"]);
    let sandbox = server.create("lazy", json!({"timeout": 3600})).await.unwrap();
    let read =
        |at| format!("dd if=/far bs=4096 skip={at} count=1 iflag=direct status=none | head -c 8");
    assert_eq!(sandbox.sh(&read(0)).await, "far away");
    // Programs that are not yet in the guest's cache would have to wait too.
    sandbox.sh("cat /bin/busybox > /dev/null; ls -l /bin > /dev/null").await;

    registry.stop();
    let script = format!("echo; {} > /dev/shm/read", read(2500));
    let mut reader = sandbox.start(&Command::shell(&script)).await.unwrap();
    assert!(matches!(reader.next().await.unwrap(), Event::Stdout(_)));
    let reads_in_flight = match aenv_harness::on_gvisor() {
        true => "pidof dd | wc -w",
        false => "read reads writes < /sys/block/vda/inflight; echo $reads",
    };
    eventually("the read waits", async || sandbox.sh(reads_in_flight).await == "1").await;
    assert_eq!(sandbox.sh("echo served; cat /dev/shm/read").await, "served");

    tokio::join!(sandbox.pause(), registry.restart()).0.unwrap();
    sandbox.resume().await.unwrap();
    eventually("the read has ended", async || sandbox.sh("cat /dev/shm/read").await == "far away")
        .await;
}
