//! A team's forced policy.

use aenv_client::{Method, Sandbox};
use aenv_harness::{Internet, Shell, output_of};
use aenv_types::build::BuildRequest;
use serde_json::json;

use super::{build, recipe, server, user};

const ALL: &str = "198.51.100.9 198.51.100.10 www.good.test www.bad.test";
const WITHIN: &str = "198.51.100.9 www.good.test";

fn probe(hosts: &str) -> String {
    format!(
        "for h in {hosts}; do wget -qO /dev/null http://$h/ 2>&- && echo -n \"$h \"; done; true"
    )
}

async fn reachable(sandbox: &Sandbox) -> String {
    sandbox.sh(&probe(ALL)).await.trim().to_owned()
}

#[tokio::test]
async fn a_teams_policy_bounds_running_sandboxes_updates_resumes_forks_and_builds() {
    let internet = Internet::start();
    let server = server(&["--dns", Internet::RESOLVER]).await;
    let (red, blue) = (user(&server, "red").await, user(&server, "blue").await);
    let sandbox = red.create("tiny", json!({"timeout": 900})).await.unwrap();
    let neighbour = blue.create("tiny", json!({"timeout": 900})).await.unwrap();
    let set =
        |flags: &str| output_of(server.cli().args(["team", "set", "red"]).args(flags.split(' ')));
    let update =
        async |policy| sandbox.request(Method::PUT, "/network", Some(&policy)).await.unwrap();

    set("--deny-out 0.0.0.0/0 --allow-out 198.51.100.9 --allow-out *.good.test");
    assert_eq!(reachable(&sandbox).await, WITHIN);
    let rules = json!({"www.bad.test": [{"transform": {"headers": {"A": "b"}}}]});
    update(json!({"denyOut": ["0.0.0.0/0"], "allowOut": ["198.51.100.0/24", "*.test"], "rules": rules})).await;
    assert_eq!(reachable(&sandbox).await, WITHIN);
    update(json!({"denyOut": ["198.51.100.9"]})).await;
    assert_eq!(reachable(&sandbox).await, "www.good.test");
    update(json!({})).await;
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!(reachable(&sandbox).await, WITHIN);
    let child = sandbox.fork(1).await.unwrap().remove(0).unwrap();
    assert_eq!(reachable(&child).await, WITHIN);

    let request = BuildRequest {
        start_command: Some(format!("({}) > /started; touch /done", probe(ALL))),
        ready_command: Some("test -e /done".into()),
        ..recipe("app", &format!("FROM tiny\nRUN ({}) > /built", probe(ALL)))
    };
    build(&red, &request).await.unwrap();
    let fresh = red.create("app", json!({})).await.unwrap();
    assert_eq!(fresh.sh("cat /built /started").await, format!("{WITHIN} {WITHIN} "));
    assert_eq!(reachable(&fresh).await, WITHIN);
    assert!(!internet.queries().contains("bad.test"));

    assert_eq!(reachable(&neighbour).await, ALL);
    set("--open-network");
    assert_eq!(reachable(&sandbox).await, ALL);
}
