//! Sandboxes that run on while their server is away.

use std::fs;

use aenv_client::{Event, Method, StatusCode};
use aenv_harness::{Internet, Seed, Server, Shell, eventually, runs};
use serde_json::json;
use sqlx::Connection;

use super::*;
use crate::replies::AsJson;

async fn catalog(server: &Server) -> sqlx::SqliteConnection {
    let url = format!("sqlite://{}/private/catalog.db", server.dir().display());
    sqlx::SqliteConnection::connect(&url).await.unwrap()
}

#[tokio::test]
async fn after_a_kill_and_after_an_upgrade_a_sandbox_has_its_commands_deadline_policy_and_volume() {
    let _internet = Internet::start();
    let mut server = Server::with(Seed::Tiny, &["--dns", Internet::RESOLVER]).await;
    server.request(Method::POST, "/volumes", Some(&json!({"name": "shared"}))).await.unwrap();
    let sandbox = server
        .sandbox_with(json!({
            "network": {"denyOut": ["0.0.0.0/0"], "allowOut": ["*.good.test"]},
            "volumeMounts": [{"name": "shared", "path": "/shared"}],
            "envVars": {"KEPT": "yes"},
        }))
        .await;
    let pid = started(&sandbox, "while echo tick; do sleep 0.2; done").await.pid();
    let brief = server.sandbox().await;
    crate::pools::fill(&server, 1, false).await;
    let own = [crate::vmm(&server, &sandbox).await.pid, crate::vmm(&server, &brief).await.pid];
    let pooled: Vec<_> = server.vmms().into_iter().filter(|pid| !own.contains(pid)).collect();
    let (before, daemon) = (sandbox.info().await.json().unwrap(), server.daemon());
    brief.set_timeout(2).await.unwrap();

    for (round, end) in [Server::crash, Server::leave].into_iter().enumerate() {
        end(&mut server);
        server.restart().await;

        assert_eq!(sandbox.info().await.json().unwrap(), before);
        assert!(matches!(
            sandbox.attach(pid).await.unwrap().next().await.unwrap(),
            Event::Stdout(_)
        ));
        assert_eq!((crate::vmm(&server, &sandbox).await.pid, server.daemon()), (own[0], daemon));
        let hosts = "www.good.test www.bad.test 198.51.100.7";
        let fetch = "wget -qO /dev/null http://$host/ 2> /dev/null && echo $host";
        assert_eq!(
            sandbox.sh(&format!("for host in {hosts}; do {fetch}; done; true")).await,
            "www.good.test"
        );
        let written =
            sandbox.sh("echo $KEPT >> /shared/file; sync; grep -c yes /shared/file").await;
        assert_eq!(written, (round + 1).to_string());
    }

    assert!(!pooled.is_empty() && !pooled.into_iter().any(runs));
    eventually("the other has timed out", async || {
        end_of(&server, &brief).await.is_some_and(|ended| ended["cause"] == "timed_out")
    })
    .await;
    assert_stops_clean(&mut server);
}

#[tokio::test]
async fn a_capture_that_a_crash_cuts_short_joins_the_next_and_its_guest_runs_on() {
    let mut server = Server::start().await;
    let sandbox = server.sandbox().await;
    let _writer = started(&sandbox, "workload run").await;
    let files = "/dev/shm/kept /synced";
    let write = format!("for f in {files}; do head -c 500000 /dev/urandom > $f; done; sync");
    let sums = sandbox.sh(&format!("{write}; md5sum {files}")).await;
    // gVisor's changes to the disk are saved with its memory.
    let (before, layers) = (server.blobs().len(), if aenv_harness::on_gvisor() { 2 } else { 3 });

    // The capture gets as far as its record: the guest is stopped, and its disk is sealed.
    let mut other = catalog(&server).await;
    let lock = other.begin_with("BEGIN IMMEDIATE").await.unwrap();
    let (paused, ()) = tokio::join!(sandbox.pause(), async {
        eventually("it is sealed", async || server.blobs().len() == before + layers).await;
        server.crash();
    });
    lock.rollback().await.unwrap();
    assert!(paused.is_err());
    server.restart().await;

    assert_eq!(sandbox.sh("workload check").await, "agree");
    server.collect().await.unwrap();
    sandbox.pause().await.unwrap();
    // A new daemon has none of the layers open.
    server.stop();
    server.restart().await;
    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh("workload hold > /dev/null; workload check").await, "agree");
    assert_eq!(
        sandbox.sh(&format!("echo 3 > /proc/sys/vm/drop_caches; md5sum {files}")).await,
        sums
    );
}

#[tokio::test]
async fn a_second_server_a_failed_start_a_bad_record_and_new_settings_cost_no_other_sandbox() {
    let mut server = Server::start().await;
    let (good, bad) = (server.sandbox().await, server.sandbox().await);
    good.sh("echo kept > /dev/shm/state").await;
    let (vmm, daemon) = (crate::vmm(&server, &bad).await.pid, server.daemon());
    let refusal = |server: &Server| {
        let refused = server.cli().args(["serve", "--listen", "127.0.0.1:8001"]).output().unwrap();
        assert!(!refused.status.success());
        String::from_utf8(refused.stderr).unwrap()
    };
    assert!(refusal(&server).contains("another server is using"));

    server.crash();
    let mut other = catalog(&server).await;
    sqlx::query("ALTER TABLE holds RENAME TO away").execute(&mut other).await.unwrap();
    assert!(refusal(&server).contains("catalog"));
    let rules = aenv_harness::output_of(std::process::Command::new("nft").args(["list", "tables"]));
    assert!(rules.contains("aenv-"), "guests are still kept from the host");
    sqlx::query("ALTER TABLE away RENAME TO holds").execute(&mut other).await.unwrap();
    let damage = sqlx::query("UPDATE sandboxes SET record = '{' WHERE id = $1").bind(bad.id());
    damage.execute(&mut other).await.unwrap();
    server.restart_with(&["--cache-size", "64M"]).await;

    assert_eq!(good.sh("cat /dev/shm/state").await, "kept");
    assert_ne!(server.daemon(), daemon, "only a new daemon has the new size");
    assert!(!runs(vmm));
    assert_eq!(bad.info().await.unwrap_err().status(), Some(StatusCode::INTERNAL_SERVER_ERROR));
    assert_eq!(server.sandboxes(&Default::default()).await.unwrap().len(), 1);
    assert!(fs::read_to_string(server.dir().join("log")).unwrap().contains("set aside"));
}
