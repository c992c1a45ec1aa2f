//! What a guest depends on outlives the server.

use std::fs;

use aenv_client::Method;
use aenv_harness::{Internet, Seed, Server, Shell, eventually, kill};
use aenv_types::disturbance::Kind;
use serde_json::json;

use super::disturbed;
use super::mirror::Mirror;
use crate::recovery::started;

const FLAGS: [&str; 4] = [Mirror::FLAG, "--dns", Internet::RESOLVER, "--pool-memory=0"];

#[tokio::test]
async fn dns_mirrors_allowed_domains_and_volumes_work_while_no_server_runs() {
    let (_internet, _mirror) = (Internet::start(), Mirror::start().await);
    let mut server = Server::with(Seed::Tiny, &FLAGS).await;
    let made = server.request(Method::POST, "/volumes", Some(&json!({"name": "v"}))).await;
    let volume = made.unwrap().1["volumeID"].as_str().unwrap().to_owned();
    let root = server.dir().join("private/volumes").join(volume).join("root");
    let network = json!({"denyOut": ["0.0.0.0/0"], "allowOut": ["good.test"]});
    let options = json!({"network": network, "volumeMounts": [{"name": "v", "path": "/v"}]});
    let sandbox = server.sandbox_with(options).await;
    let url = Mirror::URL;
    let lines = |name: &str| fs::read_to_string(root.join(name)).unwrap_or_default();

    let round = format!(
        "wget -qO /dev/null good.test && wget -qO- {url}/x && ! wget -qO- bad.test 2>/dev/null"
    );
    let rounds = format!("while :; do {{ {round} || echo failed; }} >> /v/rounds; done");
    let downloads =
        format!("while :; do {{ wget -qO- {url}/slow || echo failed; }} >> /v/slow; done");
    sandbox.sh(&format!("({rounds}) >/dev/null 2>&1 & ({downloads}) >/dev/null 2>&1 &")).await;
    for end in [Server::crash, Server::leave] {
        end(&mut server);
        let before = (lines("rounds").len(), lines("slow").len());
        let goes_on =
            async || lines("rounds").len() > before.0 + 9 && lines("slow").len() > before.1;
        eventually("the guest goes on without a server", goes_on).await;
        server.restart().await;
    }

    let before = lines("slow").len();
    eventually("a download has spanned the restart", async || lines("slow").len() > before).await;
    assert!(!(lines("rounds") + &lines("slow")).contains("failed"), "{}", lines("rounds"));
    assert!(disturbed(&server, &sandbox).await.iter().all(|kind| *kind == Kind::ServerAway));
    server.stop();
    assert_eq!(server.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_daemon_that_dies_or_has_other_settings_is_replaced_with_the_same_policies() {
    let (_internet, _mirror) = (Internet::start(), Mirror::start().await);
    let mut server = Server::with(Seed::Tiny, &FLAGS[1..]).await;
    server.request(Method::POST, "/volumes", Some(&json!({"name": "v"}))).await.unwrap();
    let sandbox = server.sandbox_with(json!({"volumeMounts": [{"name": "v", "path": "/v"}]})).await;
    let network = json!({"denyOut": ["0.0.0.0/0"], "allowOut": ["good.test"]});
    sandbox.request(Method::PUT, "/network", Some(&network)).await.unwrap();
    let works = "echo >> /v/file; until wget -qO /dev/null good.test; do :; done; ! wget bad.test";

    kill(server.services().unwrap());
    started(&sandbox, &format!("echo; {works}")).await.wait().await.unwrap();
    assert!(disturbed(&server, &sandbox).await.contains(&Kind::Services));

    server.leave();
    server.restart_with(&FLAGS).await;
    assert_eq!(sandbox.sh(&format!("{works}; wget -qO- {}/x", Mirror::URL)).await, "42");
    assert_eq!(sandbox.sh("wc -l < /v/file").await, "2");
}
