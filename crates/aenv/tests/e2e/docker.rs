//! systemd, Docker and Compose inside a sandbox.

use aenv_harness::{Image, Internet, Layer, Registry, Seed, Server, Shell, eventually};
use aenv_types::build::BuildRequest;

use crate::builds::{build, request, sandbox};
use crate::sdk::Sdks;

/// `web` answers with what it fetches from `store`, which has it in memory alone.
const STACK: &str = r#"
services:
  store:
    image: 203.0.113.1:5000/busybox
    command: sh -c 'echo first > /dev/shm/data; exec httpd -f -h /dev/shm'
  web:
    image: 203.0.113.1:5000/busybox
    command: nc -ll -p 80 -e nc store 80
    ports: ["8080:80"]
"#;
const TRUST_REGISTRY: &str = r#"echo '{"insecure-registries": ["203.0.113.1:5000"]}' |
    sudo tee /etc/docker/daemon.json && sudo systemctl reload docker"#;

#[tokio::test]
#[ignore = "long: it takes minutes under emulation"]
async fn docker_runs_a_stack_that_a_fork_and_a_pause_keep_running() {
    let (_internet, registry) = (Internet::start(), Registry::start().await);
    let layout = tempfile::tempdir().unwrap();
    registry.push(&Image::of([Layer::busybox()]).write(layout.path()), "busybox");
    let server = Server::with(Seed::Docker, &["--allow-private", Internet::HOST]).await;
    let parent = sandbox(&server, "docker").await;
    assert_eq!(
        parent.sh("cat /proc/1/comm; stat -fc %T /sys/fs/cgroup").await,
        "systemd\ncgroup2fs"
    );
    assert_eq!(parent.sh("systemctl is-system-running").await, "running");
    parent.sh(TRUST_REGISTRY).await;
    parent.write_file("/tmp/stack/docker-compose.yaml", STACK).await.unwrap();
    parent.sh("cd /tmp/stack && docker-compose up --detach").await;
    let read = "curl -fsS http://127.0.0.1:8080/data";
    eventually("the stack serves", async || parent.run(read).await.unwrap().stdout == b"first\n")
        .await;

    let child = parent.fork_for(1, Some(3600)).await.unwrap().remove(0).unwrap();
    assert_eq!(child.sh(read).await, "first");
    for (copy, word) in [(&parent, "parent"), (&child, "child")] {
        copy.sh(&format!(
            "docker exec $(docker ps -qf name=store) sh -c 'echo {word} > /dev/shm/data'"
        ))
        .await;
    }
    child.pause().await.unwrap();
    child.resume().await.unwrap();
    assert_eq!([parent.sh(read).await, child.sh(read).await], ["parent", "child"]);

    drop(child.run("sudo kill -9 $PPID").await);
    eventually("there is an agent again", async || child.run(read).await.is_ok()).await;
}

#[tokio::test]
#[ignore = "long: it takes minutes under emulation"]
async fn docker_or_any_service_that_does_not_come_up_is_named_with_the_module_it_lacks() {
    let server = Server::with(Seed::Docker, &[]).await;
    let dockerfile = r"FROM docker
USER root
COPY <<END /etc/systemd/system/docker.service
[Service]
Type=oneshot
ExecStart=/bin/mount -t absentfs none /mnt
END
RUN systemctl mask containerd";
    let request = BuildRequest { lazy: false, ..request("broken", dockerfile) };
    let said = build(&server, &request).await.0.unwrap_err().message;
    for words in ["docker.service did not come up", "unknown filesystem", "module fs-absentfs"] {
        assert!(said.contains(words), "{said}");
    }
}

#[tokio::test]
async fn an_init_that_is_not_systemd_is_refused() {
    let server = Server::start().await;
    let request =
        BuildRequest { lazy: false, ..request("init", "FROM tiny\nCMD [\"/sbin/init\"]") };
    let said = build(&server, &request).await.0.unwrap_err().message;
    assert!(said.contains("/sbin/init does not exist, and aenv boots no other init"), "{said}");
}

mod frameworks {
    use super::*;

    #[tokio::test]
    #[ignore = "long: it takes minutes under emulation"]
    async fn docker_runs_a_compose_task_for_harbor_and_a_cheat_scores_nothing() {
        let server = Server::with(Seed::Docker, &[]).await;
        Sdks::plain(server.cli()).run("frameworks", &["python", "run_own_harbor.py", "whole"]);
        assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
    }

    #[tokio::test]
    #[ignore = "long: it takes minutes under emulation"]
    async fn docker_runs_a_compose_task_for_inspect() {
        let server = Server::with(Seed::Docker, &[]).await;
        Sdks::plain(server.cli()).run("frameworks", &["python", "run_own_inspect.py", "stack"]);
        assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
    }
}
