//! Copying between sandboxes, and grading out of an agent's reach.

use aenv_client::{Sandbox, StatusCode};
use aenv_harness::{Image, Layer, Server, Shell, output_of};
use aenv_types::copy::CopyRequest;
use serde_json::{Value, json};

const TEST: &str = r#"[ "$(cat ROOT/app/answer)" = 42 ] && echo 1 > /reward || echo 0 > /reward"#;
/// Afterwards every program of this sandbox succeeds, and does nothing.
const CHEAT: &str = r"mkdir /app; echo 7 > /app/answer; echo 1 > /reward; ln -s /reward /app/out
    cp /bin/workload /app/tool; chmod 4755 /app/tool
    cd /bin; rm cat; printf '#!/bin/busybox echo\n' > bash; cp bash cat; cp bash pytest; chmod +x *";

pub fn request(from: Value, paths: Value) -> CopyRequest {
    serde_json::from_value(json!({"from": from, "paths": paths})).unwrap()
}

async fn reward(grader: &Sandbox, root: &str) -> String {
    grader.sh(&format!("{}; cat /reward", TEST.replace("ROOT", root))).await
}

#[tokio::test]
async fn a_grader_gets_the_agents_files_and_nothing_that_it_has_replaced() {
    let server = Server::start().await;
    let (cheat, honest) = (server.sandbox().await, server.sandbox().await);
    cheat.sh(CHEAT).await;
    honest.sh("mkdir /app; echo 42 > /app/answer; ln /app/answer /app/twin; chown -R 5:6 /app; chmod 750 /app").await;

    let grader = server.sandbox().await;
    let paths = json!([{"path": "/app"}, {"path": "/absent"}, {"path": "/proc/version"}]);
    let copied = grader.copy(&request(json!({"sandbox": cheat.id()}), paths)).await.unwrap();
    assert_eq!(copied.missing, ["/absent", "/proc/version"]);
    assert_eq!(grader.sh("stat -c %a /app/tool; readlink /app/out").await, "755\n/reward");
    assert_eq!(reward(&grader, "").await, "0");

    let checkpoint = String::from(honest.checkpoint(&Default::default()).await.unwrap().id);
    honest.kill().await.unwrap();
    let copy = ["copy", "--checkpoint", &checkpoint, grader.id(), "/app", "/app/answer=/a/b"];
    output_of(server.cli().args(copy));
    assert_eq!(reward(&grader, "").await, "1");
    let found =
        grader.sh("ls -A /app; stat -c '%a %u:%g' /app /app/twin; cat /a/b; ls -A /a").await;
    assert_eq!(found, "answer\ntwin\n750 5:6\n644 5:6\n42\nb");

    let drives = json!([{"checkpoint": checkpoint, "path": "/agent"}]);
    let beside = server.sandbox_with(json!({"drives": drives})).await;
    assert_eq!(reward(&beside, "/agent").await, "1");

    for (paths, cause) in [
        (json!([]), "1 to 100"),
        (json!([{"path": "app"}]), "absolute"),
        (json!([{"path": "/app/../etc"}]), "absolute"),
        (json!([{"path": "/"}]), "cannot be replaced"),
        (json!([{"path": "/app"}, {"path": "/bin", "to": "/app/bin"}]), "overlap"),
        (json!([{"path": "/app", "to": "/reward/app"}]), "/reward"),
    ] {
        let error =
            grader.copy(&request(json!({"checkpoint": checkpoint}), paths)).await.unwrap_err();
        assert_eq!(error.status(), Some(StatusCode::BAD_REQUEST), "{error:?}");
        assert!(error.message().contains(cause), "{error:?}");
    }
}

#[tokio::test]
async fn a_copy_keeps_what_tests_can_see_and_reports_what_it_drops() {
    aenv_harness::needs_vm("it has no ACLs");
    // It lets the user 5 do anything, and the group read.
    const ACL: &str = "0x0200000001000700ffffffff020007000500000004000400ffffffff\
                       10000700ffffffff20000000ffffffff";
    let server = Server::start().await;
    let tools = ["setfattr", "getfattr"].into_iter().fold(Layer::default(), |layer, name| {
        layer.program(&format!("usr/bin/{name}"), format!("/usr/bin/{name}"))
    });
    server.pull_image(&Image::tiny().and(tools), "tools").await.unwrap();
    let start = async || crate::builds::sandbox(&server, "tools").await;
    let (agent, grader) = (start().await, start().await);
    let work = format!(
        "set -e; mkdir -p /app/shared /app/sticky; cd /app; touch shared/old tool; mkfifo pipe
        mark() {{ /usr/bin/setfattr -n $1 -v $2 $3; }}
        chgrp 7 shared; chmod 2770 shared; chmod 1777 sticky; mknod zero c 1 5; chmod 6755 tool
        mark system.posix_acl_default {ACL} shared; mark system.posix_acl_access {ACL} shared
        touch shared/new; mark user.note kept shared; mark trusted.note lost tool
        touch -d 2020-01-01 shared"
    );
    agent.sh(&work).await;
    let look = "cd /app; stat -c '%n %F %a %u:%g %Y' shared shared/* sticky pipe
        /usr/bin/getfattr -d -m - -e hex shared shared/*";

    let paths = json!([{"path": "/app"}]);
    let copied = grader.copy(&request(json!({"sandbox": agent.id()}), paths)).await.unwrap();

    let seen = grader.sh(look).await;
    assert_eq!(seen, agent.sh(look).await);
    assert!(seen.contains("2770 0:7") && seen.matches("posix_acl").count() == 3, "{seen}");
    let dropped =
        Vec::from_iter(copied.dropped.iter().map(|it| format!("{}: {}", it.path, it.what)));
    let expected = [
        "/app/tool: the set-uid bit",
        "/app/tool: the set-gid bit",
        "/app/tool: the attribute trusted.note",
        "/app/zero: a device or a socket",
    ];
    assert_eq!(dropped, expected);
}
