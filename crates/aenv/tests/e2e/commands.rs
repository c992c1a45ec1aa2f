//! Commands and transfers under strain.

use std::fs;

use aenv_client::{Command, Event, Sandbox};
use aenv_harness::{Server, Shell, eventually};
use aenv_types::MIB;
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::http;
use crate::replies::{AsJson, AsRows};

#[tokio::test]
async fn a_command_that_runs_out_of_memory_is_reported_as_such_and_the_agent_lives() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let output = sandbox.run("exec sort /dev/zero").await.unwrap();
    assert!(output.error.as_ref().unwrap().starts_with("out of memory"), "{output:?}");
    assert_eq!(sandbox.sh("echo alive").await, "alive");
}

#[tokio::test]
async fn a_timeout_kills_or_pauses_and_only_traffic_with_the_token_wakes() {
    let server = Server::start().await;
    let killed = server.sandbox().await;
    let paused =
        server.sandbox_with(json!({"autoPause": true, "autoResume": {"enabled": true}})).await;
    paused.sh("echo kept > /dev/shm/file").await;
    let sleeper = killed.start(&Command::shell("sleep 1000")).await.unwrap();

    for sandbox in [&killed, &paused] {
        sandbox.set_timeout(1).await.unwrap();
    }

    assert!(sleeper.wait().await.unwrap_err().message().contains("it timed out"));
    let is_paused = async || paused.info().await.json().unwrap()["state"] == "paused";
    eventually("it has paused", is_paused).await;
    for path in ["/health", "/files?path=/dev/shm/file"] {
        let request =
            http().get(format!("{}{path}", server.url())).header("e2b-sandbox-id", paused.id());
        assert!(!request.send().await.unwrap().status().is_success());
    }
    assert!(is_paused().await);
    let (one, two) = tokio::join!(paused.sh("cat /dev/shm/file"), paused.sh("cat /dev/shm/file"));
    assert_eq!([one, two], ["kept", "kept"]);
}

#[tokio::test]
async fn creates_under_one_idempotency_key_give_one_sandbox() {
    let server = Server::start().await;
    let create = async || {
        let request =
            http().post(format!("{}/v2/sandboxes", server.url())).header("x-api-key", server.key());
        let reply =
            request.header("idempotency-key", "once").json(&json!({"templateID": "tiny"})).send();
        reply.await.unwrap().error_for_status().unwrap().text().await.unwrap()
    };
    let (one, two) = tokio::join!(create(), create());
    assert_eq!([&one, &two], [&create().await; 2]);
    assert_eq!(server.node_status().await.unwrap().guests.len(), 1);
}

fn peak_mib(status: &str) -> u64 {
    // gVisor keeps no peak.
    let find = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let line = find("VmHWM:").or_else(|| find("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

async fn peaks(server: &Server, sandbox: &Sandbox) -> [u64; 2] {
    let own = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    [peak_mib(&own), peak_mib(&sandbox.sh("cat /proc/$PPID/status").await)]
}

async fn transfers_stream(file_mib: u64, output_mib: u64) {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let before = peaks(&server, &sandbox).await;
    let byte_at = |offset: u64| (offset / MIB % 251) as u8;

    let chunks = stream::iter(0..file_mib)
        .map(move |index| std::io::Result::Ok(vec![byte_at(index * MIB); 1 << 20]));
    let request = http()
        .post(format!("{}/files?path=/big", server.url()))
        .header("e2b-sandbox-id", sandbox.id());
    let request = request
        .header("x-access-token", sandbox.token())
        .header("content-type", "application/octet-stream");
    request
        .body(reqwest::Body::wrap_stream(chunks))
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();

    let (mut download, mut offset) = (sandbox.files(None).download("/big").await.unwrap(), 0);
    while let Some(chunk) = download.chunk().await.unwrap() {
        assert_eq!(chunk[0], byte_at(offset));
        offset += chunk.len() as u64;
        assert_eq!(chunk[chunk.len() - 1], byte_at(offset - 1));
    }
    assert_eq!(offset, file_mib * MIB);

    let script = format!("dd if=/big bs=1M count={output_mib} 2> /dev/null");
    let (mut process, mut length) = (sandbox.start(&Command::shell(&script)).await.unwrap(), 0);
    while let Event::Stdout(bytes) = process.next().await.unwrap() {
        length += bytes.len() as u64;
    }
    assert_eq!(length, output_mib * MIB);

    let after = peaks(&server, &sandbox).await;
    eprintln!("peak MiB of the server and the agent: {before:?} before, {after:?} after");
    assert!(after[0] < before[0] + 32 && after[1] < before[1] + 32);
}

#[tokio::test]
async fn transfers_grow_neither_server_nor_agent() {
    transfers_stream(128, 64).await;
}

#[tokio::test]
#[ignore = "takes minutes under emulation"]
async fn transfers_of_gibibytes_grow_neither_server_nor_agent() {
    transfers_stream(2048, 1024).await;
}

#[tokio::test]
async fn a_burst_of_creates_waits_its_turn_and_none_fails() {
    let server = Server::start().await;
    let burst = (0..24).map(async |_| {
        let sandbox = server.sandbox().await;
        assert_eq!(sandbox.sh("echo $E2B_SANDBOX_ID").await, sandbox.id());
    });
    futures_util::future::join_all(burst).await;
    assert_eq!(server.node_status().await.unwrap().guests.len(), 24);
}

#[tokio::test]
async fn a_paused_sandbox_is_deleted_when_its_retention_ends() {
    let mut server = Server::start().await;
    let before = server.blobs();
    let expiring = server.sandbox_with(json!({"pausedRetentionSeconds": 3600})).await;
    let kept = server.sandbox().await;
    for sandbox in [&expiring, &kept] {
        sandbox.pause().await.unwrap();
    }
    server.stop();

    // The shortest retention is an hour, so both pauses are moved back by two.
    let catalog =
        aenv_catalog::Catalog::open(&server.dir().join("private/catalog.db")).await.unwrap();
    for sandbox in [&expiring, &kept] {
        let mut record =
            catalog.sandboxes.get(&sandbox.id().parse().unwrap()).await.unwrap().unwrap();
        let aenv_types::sandbox::State::Paused(pause) = &mut record.state else { panic!() };
        pause.at -= std::time::Duration::from_secs(7200);
        catalog.sandboxes.update(&record).await.unwrap();
    }
    catalog.close().await;
    server.restart().await;

    let listed = async || server.sandboxes(&Default::default()).await.rows().unwrap();
    eventually("one has gone", async || listed().await.len() == 1).await;
    assert_eq!(listed().await[0]["sandboxID"], kept.id());
    server.sandbox_named(kept.id()).await.kill().await.unwrap();
    eventually("its blobs have gone", async || server.blobs() == before).await;
}
