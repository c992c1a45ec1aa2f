//! Every end has a cause, which outlives the sandbox.

use aenv_client::{Command, EndFilter, StatusCode};
use aenv_harness::{CRASH, Server, eventually, on_gvisor, output_of};
use aenv_types::end::Cause;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::replies::{AsJson, AsRows};

/// Linux panics, and kills no process first. Under gVisor that is the stopped agent's job.
const EXHAUST: &str = "echo 2 > /proc/sys/vm/panic_on_oom || kill -STOP $PPID; \
    mount -t tmpfs -o size=2g all /dev/shm; fallocate -l 2g /dev/shm/all";

#[tokio::test]
async fn each_cause_reaches_the_broken_stream_later_calls_the_list_and_the_cli() {
    let mut server = Server::start().await;
    // `storage::full` has the small disk that one needs, and gVisor cannot be powered off.
    let is_tried = |it: &Cause| *it != Cause::OutOfDisk && !(*it == Cause::ShutDown && on_gvisor());
    let all = Vec::from_iter(Cause::ALL.into_iter().filter(is_tried));
    for &cause in &all {
        let metadata = json!({"run": "a&b", "rollout": cause.name()});
        let sandbox = server.sandbox_with(json!({"metadata": metadata})).await;
        let mut stream = sandbox.start(&Command::shell("sleep 60")).await.unwrap();
        match cause {
            Cause::Killed => sandbox.kill().await.unwrap(),
            Cause::TimedOut => sandbox.set_timeout(1).await.unwrap(),
            Cause::OutOfMemory => drop(sandbox.run(EXHAUST).await),
            Cause::OutOfDisk => unreachable!(),
            Cause::Crashed => drop(sandbox.run(CRASH).await),
            Cause::ShutDown => drop(sandbox.run("poweroff -f").await),
            Cause::PlatformFault => {
                let pid = crate::vmm(&server, &sandbox).await.pid;
                kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).unwrap();
            }
        }

        let broken = stream.next().await.unwrap_err();
        let later = sandbox.run("true").await.unwrap_err();
        let gone = sandbox.info().await.unwrap_err();
        for error in [&broken, &later, &gone] {
            assert!(error.message().contains(&cause.to_string()), "{cause:?}: {error:?}");
        }
        let is_fault = cause == Cause::PlatformFault;
        assert_eq!(broken.error_code(), Some(if is_fault { "internal" } else { "unavailable" }));
        assert_eq!(later.status().unwrap().as_u16(), if is_fault { 500 } else { 502 });
        assert_eq!(
            (gone.status(), gone.error_code()),
            (Some(StatusCode::NOT_FOUND), Some(cause.name()))
        );
        let end = server.end_of(sandbox.id()).await.json().unwrap();
        assert_eq!((&end["cause"], &end["metadata"]), (&json!(cause), &metadata));
        let usual = if cause == Cause::Killed { "caller" } else { "agent" };
        assert_eq!(end["fault"], if is_fault { "platform" } else { usual });
    }
    server.sandbox().await.kill().await.unwrap();
    server.stop();
    server.restart().await;

    let of_run = EndFilter { metadata: vec![("run".into(), "a&b".into())], ..EndFilter::default() };
    let ends = server.ends(&of_run).await.rows().unwrap();
    let causes: Vec<_> = ends.iter().rev().map(|end| &end["cause"]).collect();
    assert_eq!(json!(causes), json!(all));
    let listed =
        output_of(server.cli().args(["ends", "--cause", "platform_fault", "--since", "1h"]));
    assert_eq!(serde_json::from_str::<Value>(&listed).unwrap(), json!([ends[0]]));
    let inspected = server.cli().args(["inspect", ends[0]["sandboxID"].as_str().unwrap()]).output();
    assert!(
        String::from_utf8_lossy(&inspected.unwrap().stderr).contains("a fault of the platform")
    );

    server.stop();
    server.restart_with(&["--keep-ends", "1s"]).await;
    let forgotten = async || server.ends(&EndFilter::default()).await.unwrap().is_empty();
    eventually("old ends are forgotten", forgotten).await;
}
