//! Our Python package, and the examples.

use aenv_harness::{Seed, Server, Shell, eventually};
use rustix::process::{Pid, Signal, kill_process};

use crate::sdk::Sdks;

#[tokio::test]
async fn the_package_works_with_bash() {
    let server = Server::with(Seed::Base, &[]).await;
    Sdks::plain(server.cli()).package("base", &[]);
}

#[tokio::test]
async fn sessions_work_with_busybox_too() {
    let server = Server::start().await;
    Sdks::plain(server.cli()).package("tiny", &["-k", "session"]);
}

#[tokio::test]
async fn the_examples_run() {
    let server = Server::with(Seed::Base, &[]).await;
    let sdks = Sdks::plain(server.cli());
    for example in ["best_of_n", "tree_search"] {
        sdks.run("python", &["python", &format!("../../../examples/{example}.py")]);
    }
    assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_outlives_the_server_and_a_dead_vmm_is_the_platforms_fault() {
    const SCRIPT: &str = r#"
import aenv, pytest, sys
sandbox = aenv.Sandbox.connect(sys.argv[1])
result = sandbox.exec("echo before; echo >> /began; until [ -e /go ]; do sleep 0.2; done; echo after; exit 3")
assert result == aenv.Result(3, b"before\nafter\n", b"", 0), result
with pytest.raises(aenv.PlatformError, match="fault of the platform"):
    sandbox.exec("echo >> /began; sleep 600")
"#;
    let mut server = Server::start().await;
    let sandbox = server.sandbox().await;
    let (sdks, id) = (Sdks::plain(server.cli()), sandbox.id().to_owned());
    let trainer =
        tokio::task::spawn_blocking(move || sdks.run("python", &["python", "-c", SCRIPT, &id]));
    let begun = async |count: &str| {
        let lines = async || sandbox.sh("touch /began; wc -l < /began").await == count;
        eventually("the command has begun", lines).await;
    };
    begun("1").await;
    server.crash();
    server.restart().await;
    sandbox.sh("touch /go").await;
    begun("2").await;
    let vmm = Pid::from_raw(crate::vmm(&server, &sandbox).await.pid.cast_signed());
    kill_process(vmm.unwrap(), Signal::KILL).unwrap();
    trainer.await.unwrap();
}
