//! Each disturbance is recorded, and the Python package then raises instead of scoring.

use std::time::Duration;

use aenv_client::{Method, Sandbox};
use aenv_harness::storage::SmallDisk;
use aenv_harness::{Internet, Seed, Server, Shell, eventually, kill};
use aenv_types::disturbance::Kind;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;

use super::mirror::{Mirror, State};
use super::{disturbed, signal};
use crate::replies::AsJson;
use crate::sdk::Sdks;

/// Runs `script` with `sandbox` and pytest at hand, while the test's thread goes on serving.
async fn python(server: &Server, sandbox: &Sandbox, script: &str) {
    let mut sdks = Sdks::plain(server.cli());
    sdks.variables.insert("AENV_PATIENCE".into(), "5".into());
    let connect = format!("sandbox = aenv.Sandbox.connect('{}')", sandbox.id());
    let script = format!("import aenv, pytest\n{connect}\n{script}");
    let run = move || sdks.run("python", &["python", "-c", &script]);
    tokio::task::spawn_blocking(run).await.unwrap();
}

async fn has_begun(sandbox: &Sandbox) {
    sandbox.sh("until rm /begun 2>/dev/null; do sleep 0.1; done").await;
}

#[tokio::test]
async fn a_mirror_or_a_resolver_that_is_down_is_recorded_and_a_guests_nonsense_is_not() {
    let (internet, mut mirror) = (Internet::start(), Mirror::start().await);
    let server = Server::with(Seed::Tiny, &[Mirror::FLAG, "--dns", Internet::RESOLVER]).await;
    let (url, sandbox) = (Mirror::URL, server.sandbox().await);
    let nonsense = format!(
        "echo junk | nc -w 1 169.254.0.24 3143; wget broken.test; wget -qO- {url}/nonsense"
    );
    python(&server, &sandbox, &format!("assert sandbox.exec('{nonsense}').exit_code == 1")).await;
    assert_eq!(disturbed(&server, &sandbox).await, []);

    for state in [State::Refusing, State::Unavailable, State::Hanging] {
        let sandbox = server.sandbox().await;
        mirror.set(state).await;
        let script = format!(
            "with pytest.raises(aenv.PlatformError, match='package mirror') as raised:
    sandbox.exec('echo so far; sleep 1; timeout 3 wget -qO- {url}/x')
assert raised.value.result.stdout == b'so far\\n'
with pytest.raises(aenv.PlatformError):
    sandbox.raise_if_disturbed()"
        );
        python(&server, &sandbox, &script).await;
        mirror.set(State::Up).await;
        sandbox.kill().await.unwrap();
        assert_eq!(disturbed(&server, &sandbox).await[0], Kind::Mirror, "{state:?}");
    }

    internet.freeze(true);
    let script = "with pytest.raises(aenv.PlatformError, match='resolvers'):
    sandbox.exec('timeout 2 wget a.test')";
    python(&server, &sandbox, script).await;
    internet.freeze(false);
    assert!(crate::metric(&server, r#"aenv_disturbances_total{kind="resolver"}"#).await >= 1.0);
}

#[tokio::test]
async fn an_outage_of_the_resolvers_that_ends_just_after_a_look_up_has_failed_is_recorded() {
    let internet = Internet::start();
    let server = Server::with(Seed::Tiny, &["--dns", Internet::RESOLVER]).await;
    let sandbox = server.sandbox().await;
    internet.freeze(true);

    let thaw = async {
        has_begun(&sandbox).await;
        // The server gives a look-up 4 s, and a probe that began only then would still be waiting.
        sleep(Duration::from_secs(5)).await;
        internet.freeze(false);
    };
    let (output, ()) = tokio::join!(sandbox.run("touch /begun; timeout 4 wget a.test"), thaw);
    assert_ne!(output.unwrap().code, 0);
    assert_eq!(disturbed(&server, &sandbox).await, [Kind::Resolver]);
}

#[tokio::test]
async fn a_stalled_vmm_or_daemon_turns_a_time_limit_or_a_silence_into_the_platforms_fault() {
    let server = Server::with(Seed::Tiny, &["--pool-memory=0"]).await;
    let late = "with pytest.raises(aenv.PlatformError, match='disturbed'):
    sandbox.exec('touch /begun; sleep 600', time_limit=6)
assert sandbox.exec('exit 3').exit_code == 3";
    for is_vmm in [true, false] {
        let sandbox = server.sandbox().await;
        let vmm = crate::vmm(&server, &sandbox).await.pid;
        let pid = if is_vmm { vmm } else { server.daemon().unwrap() };
        let stall = async {
            has_begun(&sandbox).await;
            signal(pid, Signal::STOP);
            sleep(Duration::from_secs(4)).await;
            signal(pid, Signal::CONT);
        };
        tokio::join!(python(&server, &sandbox, late), stall);
        assert_eq!(disturbed(&server, &sandbox).await, [Kind::Stall]);
    }

    let sandbox = server.sandbox().await;
    signal(crate::vmm(&server, &sandbox).await.pid, Signal::STOP);
    let silent = "with pytest.raises(aenv.PlatformError, match='its VMM was stopped'):
    sandbox.exec('true')";
    let healthy = json!({"requireHealthyGuest": true});
    let pause = sandbox.request(Method::POST, "/pause", Some(&healthy));
    let ((), paused) = tokio::join!(python(&server, &sandbox, silent), pause);
    assert_eq!(paused.unwrap_err().error_code(), Some("platform_fault"));
    sandbox.set_timeout(1).await.unwrap();
    eventually("it has timed out", async || server.end_of(sandbox.id()).await.is_ok()).await;
    let end = server.end_of(sandbox.id()).await.json().unwrap();
    assert_eq!((&end["cause"], &end["fault"]), (&json!("timed_out"), &json!("platform")));
}

#[tokio::test]
async fn held_writes_a_forced_sleep_and_a_return_to_a_capture_are_recorded_and_outlive_a_crash() {
    aenv_harness::needs_vm("a full disk stops its guest before any write can wait");
    let (disk, flags) = (SmallDisk::new(512), ["--reserve=64M", "--pool-memory=0"]);
    let mut server = Server::in_dir(&disk.path().join("data"), Seed::Tiny, &flags).await;
    let sandbox = server.sandbox_with(json!({"onFault": "restore"})).await;
    let good = sandbox.checkpoint(&Default::default()).await.unwrap().id;

    disk.leave_free(0);
    let free = async {
        let is_held = async || disturbed(&server, &sandbox).await == [Kind::DiskHeld];
        eventually("its write is held", is_held).await;
        disk.leave_free(u64::MAX);
    };
    let write = "with pytest.raises(aenv.PlatformError, match='waited for room'):
    sandbox.exec('dd if=/dev/urandom of=/file bs=1M count=9 conv=fsync; false')";
    let (sdks, id) = (Sdks::plain(server.cli()), sandbox.id().to_owned());
    // Connecting would write to the catalog, which has no room to grow.
    let script = format!("import aenv, pytest\nsandbox = aenv.Sandbox.connect('{id}')\n{write}");
    let trainer =
        tokio::task::spawn_blocking(move || sdks.run("python", &["python", "-c", &script]));
    tokio::join!(trainer, free).0.unwrap();

    server.stop();
    server.restart().await;
    sandbox.sh("true").await;
    kill(crate::vmm(&server, &sandbox).await.pid);
    eventually("it has returned", async || sandbox.info().await.json().unwrap()["rollbacks"] == 1)
        .await;
    server.crash();
    server.restart().await;
    let mut kinds = disturbed(&server, &sandbox).await;
    kinds.retain(|kind| *kind != Kind::ServerAway);
    assert_eq!(kinds, [Kind::DiskHeld, Kind::Sleep, Kind::Returned]);

    let script = format!(
        "assert sandbox.exec('true').exit_code == 0
with pytest.raises(aenv.PlatformError, match='its last capture'):
    sandbox.exec('false')
assert sandbox.rollback('{good}').exec('false').exit_code == 1"
    );
    python(&server, &sandbox, &script).await;
}

#[tokio::test]
async fn a_stopped_server_spares_a_renewed_lease_and_a_lapsed_one_is_not_the_agents_fault() {
    let server = Server::start().await;
    let sandbox = server.sandbox_with(json!({"metadata": {"run": "one"}})).await;
    let script = "run = aenv.Run('one', lease=4).__enter__()
assert sandbox.exec('touch /begun; sleep 12').exit_code == 0
run._over.set()
with pytest.raises(aenv.PlatformError, match='timed out'):
    sandbox.exec('sleep 600')";
    let stop = async {
        has_begun(&sandbox).await;
        signal(server.pid(), Signal::STOP);
        sleep(Duration::from_secs(8)).await;
        signal(server.pid(), Signal::CONT);
    };
    tokio::join!(python(&server, &sandbox, script), stop);
    let counted = r#"aenv_ends_total{cause="timed_out",fault="platform"}"#;
    assert_eq!(crate::metric(&server, counted).await, 1.0);
}
