//! Copying between sandboxes, and grading out of an agent's reach.

use aenv_client::{Sandbox, StatusCode};
use aenv_harness::{Server, Shell, output_of};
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
    honest.sh("mkdir /app; echo 42 > /app/answer; chown -R 5:6 /app; chmod 750 /app").await;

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
    let found = grader.sh("ls -A /app; stat -c '%a %u:%g' /app; cat /a/b; ls -A /a").await;
    assert_eq!(found, "answer\n750 5:6\n42\nb");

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
