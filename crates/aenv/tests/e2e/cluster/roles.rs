//! What each role takes, and whom it answers.

use std::process::Command;

use aenv_client::{Client, StatusCode};
use aenv_harness::{Postgres, binary, isolate, output_of};
use aenv_types::access::{NewKey, Role};
use serde_json::{Value, json};

use super::*;
use crate::http;
use crate::replies::AsRows;

fn aenv(line: &str) -> Command {
    isolate();
    let mut command = Command::new(binary());
    command.env_clear().args(line.split(' ')).arg("--config=/dev/null");
    command
}

#[test]
fn a_setting_that_a_role_would_ignore_is_refused() {
    let database = "--database=postgres://aenv:hush@127.0.0.1/aenv";
    for (flags, words) in [
        ("--role=node".to_owned(), "--database"),
        (database.to_owned(), "--database is for a server with --role"),
        (format!("{database} --role=gateway --cache-size=1G"), "--cache-size is for nodes"),
        (format!("{database} --role=gateway --lease=5s"), "--lease is for nodes"),
        (format!("{database} --role=node --domain=a.test"), "--domain is for gateways"),
        (format!("{database} --role=gateway"), "needs the first admin key"),
        (format!("{database} --role=gateway --admin-key={KEY}"), "cannot open the catalog"),
        (format!("--database=mysql://a:hush@b --role=gateway --admin-key={KEY}"), "postgres://"),
    ] {
        let output = aenv(&format!("serve {flags}")).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains(words), "{flags}: {said}");
        assert!(!said.contains("hush"), "{said}");
    }
}

#[tokio::test]
async fn a_node_answers_only_members_and_a_gateway_passes_on_only_what_a_key_allows() {
    let cluster = cluster(2, &[]).await;
    let sandbox = cluster.sandbox_on(0, json!({})).await;
    let forged = json!({"team": "default", "role": "admin", "key": "a".repeat(20), "hash": ""});
    let forge = |client: &reqwest::Client, url: String| {
        let request = client.get(format!("{url}/sandboxes/{}", sandbox.id()));
        request.header("aenv-caller", forged.to_string()).header("aenv-edge", "http://a").send()
    };
    let stranger =
        reqwest::Client::builder().no_proxy().danger_accept_invalid_certs(true).build().unwrap();
    let node = cluster.nodes[0].address();
    forge(&stranger, format!("https://{node}:7000")).await.unwrap_err();
    forge(&stranger, format!("http://{node}:7000")).await.unwrap_err();
    assert_eq!(forge(&stranger, cluster.nodes[0].url()).await.unwrap().status(), 404);
    assert_eq!(forge(&stranger, cluster.url().into()).await.unwrap().status(), 401);
    let call = http().post(format!("{}/aenv/cluster/v1", cluster.url())).header("x-api-key", KEY);
    assert_eq!(call.json("drain").send().await.unwrap().status(), 404);

    // Made through one gateway, and used at once through the other.
    let new = NewKey { team: "other".parse().unwrap(), role: Role::User, name: String::new() };
    let key = cluster.create_key(&new).await.unwrap().key;
    let other = Client::new(&cluster.gateways[1].url(), &key).unwrap();
    assert_eq!(
        other.sandbox(sandbox.id()).await.unwrap_err().status(),
        Some(StatusCode::NOT_FOUND)
    );
    assert_eq!(other.sandboxes(&Default::default()).await.rows().unwrap(), [Value::Null; 0]);
    assert_eq!(other.nodes().await.unwrap_err().status(), Some(StatusCode::FORBIDDEN));
    let pinned = other.on_node("node-0").create("tiny", json!({})).await;
    assert_eq!(pinned.unwrap_err().status(), Some(StatusCode::FORBIDDEN));
    assert!(cluster.node_status().await.unwrap_err().message().contains("about one node"));
    assert!(cluster.metrics().await.unwrap().contains(r#"aenv_nodes{state="ready"} 2"#));

    let create = async |node: &str| {
        let request = http().post(format!("{}/sandboxes", cluster.url())).header("x-api-key", KEY);
        let request = request.header("aenv-node", node).header("idempotency-key", "once");
        let reply = request.json(&json!({"templateID": "tiny"})).send().await.unwrap();
        reply.json::<Value>().await.unwrap()["sandboxID"].as_str().unwrap().to_owned()
    };
    let (first, second) = tokio::join!(create("node-0"), create("node-1"));
    assert_eq!(first, second);
}

#[tokio::test]
#[ignore = "long: it takes minutes under emulation"]
async fn the_benchmark_fills_simulated_nodes_evenly_and_spares_a_database_in_use() {
    let postgres = Postgres::start().await;
    let line = format!("bench cluster --nodes=20 --sandboxes=1000 --database={}", postgres.url());
    let report: Value = serde_json::from_str(&output_of(&mut aenv(&line))).unwrap();
    let [least, most] = [0, 1].map(|end| report["on_a_node"][end].as_u64().unwrap());
    assert!(least > 20 && most < 160, "{report}");
    let again = aenv(&line).output().unwrap();
    assert!(String::from_utf8_lossy(&again.stderr).contains("give an empty one"));
}
