//! Reverse port forwards, by which a guest calls its trainer.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use aenv_client::{Client, Sandbox};
use aenv_harness::{Background, Server, Shell, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

/// Sends two lines, the second only once the first has been answered.
const CALL: &str = "nc 127.0.0.1 9000 -e sh -c 'echo one; read a; echo $a-two; read b; echo $b > /heard'; cat /heard; rm /heard";

/// A trainer that answers each line at once, in capitals. It gives its port.
async fn trainer() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (reader, mut writer) = stream.into_split();
                let mut lines = tokio::io::BufReader::new(reader).lines();
                while let Ok(Some(line)) = lines.next_line().await {
                    writer
                        .write_all(format!("{}\n", line.to_uppercase()).as_bytes())
                        .await
                        .unwrap();
                }
            });
        }
    });
    port
}

async fn forward(cli: Command, target: &[&str]) -> Background {
    forward_to(cli, target, trainer().await)
}

/// Returns once port 9000 of the guests leads to `port` here.
pub fn forward_to(mut cli: Command, target: &[&str], port: u16) -> Background {
    let mapping = format!("9000:127.0.0.1:{port}");
    let mut process = Background::spawn(
        cli.arg("reverse-forward").args(target).arg(mapping).stdout(Stdio::piped()),
    );
    let line = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(line.contains(":9000 -> 127.0.0.1:"), "{line}");
    process
}

async fn offline(client: &Client, run: &str) -> Sandbox {
    let options =
        json!({"timeout": 3600, "allow_internet_access": false, "metadata": {"run": run}});
    client.create("tiny", options).await.unwrap()
}

async fn fork(sandbox: &Sandbox) -> Sandbox {
    sandbox.fork_for(1, Some(3600)).await.unwrap().remove(0).unwrap()
}

async fn is_closed(sandbox: &Sandbox) -> bool {
    sandbox.run("nc 127.0.0.1 9000 -e true").await.unwrap().code != 0
}

#[tokio::test]
async fn a_sandbox_and_its_later_forks_reach_the_trainer_across_a_pause_and_a_restart_and_no_other_does()
 {
    let mut server = Server::start().await;
    let (sandbox, stranger) = (offline(&server, "a").await, offline(&server, "a").await);
    let earlier = fork(&sandbox).await;
    let process = forward(server.cli(), &[sandbox.id()]).await;
    assert_eq!(sandbox.sh(CALL).await, "ONE-TWO");

    let child = fork(&sandbox).await;
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!([sandbox.sh(CALL).await, fork(&child).await.sh(CALL).await], ["ONE-TWO"; 2]);
    server.crash();
    server.restart().await;
    assert_eq!(server.sandbox_named(child.id()).await.sh(CALL).await, "ONE-TWO");

    let burst = "for n in $(seq 100); do nc 127.0.0.1 9000 -e sh -c \"echo a$n; head -1 >> /all\" & done; wait; sort -u /all | wc -l";
    assert_eq!(sandbox.sh(burst).await, "100");
    assert!(is_closed(&earlier).await && is_closed(&stranger).await);
    drop(process);
    eventually("the port is closed", async || {
        !sandbox.sh("cat /proc/net/tcp").await.contains(":2328 00000000:0000 0A")
    })
    .await;
}

#[tokio::test]
async fn a_port_that_is_taken_is_refused_and_a_forward_keeps_no_sandbox_awake() {
    let server = Server::start().await;
    let busy = offline(&server, "a").await;
    busy.sh("httpd -p 9000").await;
    let refused = server.cli().args(["reverse-forward", busy.id(), "9000"]).output().unwrap();
    assert!(
        !refused.status.success()
            && String::from_utf8_lossy(&refused.stderr).contains("listens on that port")
    );

    let _process = forward(server.cli(), &["--metadata", "of=a=b"]).await;
    let idle = server.sandbox_with(json!({"idlePauseSeconds": 2, "metadata": {"of": "a=b"}})).await;
    eventually("it sleeps", async || idle.info().await.unwrap().listed.asleep).await;
    assert_eq!(idle.sh(CALL).await, "ONE-TWO");
}

#[tokio::test]
async fn every_sandbox_of_a_run_reaches_the_trainer_from_its_first_command_on_any_node() {
    let mut cluster = crate::cluster::cluster(1, &[]).await;
    let (ours, stranger) = (offline(&cluster, "ours").await, offline(&cluster, "other").await);
    let _process = forward(cluster.cli(), &["--run", "ours"]).await;
    assert_eq!(ours.sh(CALL).await, "ONE-TWO");
    assert_eq!(offline(&cluster, "ours").await.sh(CALL).await, "ONE-TWO");

    cluster.add_node().await;
    let joined = offline(&cluster.on(1), "ours").await;
    eventually("the new node has the forward", async || !is_closed(&joined).await).await;
    assert_eq!(offline(&cluster.on(1), "ours").await.sh(CALL).await, "ONE-TWO");
    assert!(is_closed(&stranger).await);
}

#[tokio::test]
async fn a_sandbox_that_starts_while_the_client_is_away_gets_a_disturbance_and_no_other_does() {
    let mut server = Server::start().await;
    let early = offline(&server, "ours").await;
    let process = forward(server.cli(), &["--run", "ours"]).await;
    let signal = |signal| kill_process(Pid::from_child(&process.0), signal).unwrap();
    signal(Signal::STOP);
    server.crash();
    server.restart().await;
    let late = offline(&server, "ours").await;
    assert!(is_closed(&late).await);

    signal(Signal::CONT);
    let lacked_the_port = async |sandbox: &Sandbox| {
        let all = sandbox.disturbances().await.unwrap();
        all.iter().any(|it| it.disturbance.detail.contains("forwarded port 9000"))
    };
    eventually("it is recorded", async || lacked_the_port(&late).await).await;
    assert_eq!([early.sh(CALL).await, late.sh(CALL).await], ["ONE-TWO"; 2]);
    assert!(!lacked_the_port(&early).await);
}
