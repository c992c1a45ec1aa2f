//! What a guest can reach, in a world that the test has made.

use aenv_client::{Method, Sandbox};
use aenv_harness::{Internet, Seed, Server, Shell};
use serde_json::{Value, json};

use crate::replies::AsJson;

const EVERYTHING: &str = "0.0.0.0/0";

async fn server(seed: Seed, flags: &[&str]) -> Server {
    Server::with(seed, &[&["--dns", Internet::RESOLVER], flags].concat()).await
}

/// Which of the hosts answer HTTP.
async fn reachable(sandbox: &Sandbox, hosts: &str) -> String {
    let fetch = "wget -qO /dev/null http://$host/health 2> /dev/null && echo -n \"$host \"";
    sandbox.sh(&format!("for host in {hosts}; do {fetch}; done; true")).await.trim().to_owned()
}

async fn update(sandbox: &Sandbox, policy: Value) {
    sandbox.request(Method::PUT, "/network", Some(&policy)).await.unwrap();
}

#[tokio::test]
async fn a_guest_reaches_the_internet_and_not_the_host_or_private_ranges() {
    let _internet = Internet::start();
    let server = server(
        Seed::Tiny,
        &["--listen", "0.0.0.0:8000", "--allow-plain-http", "--allow-private", "10.99.0.5"],
    )
    .await;
    let sandbox = server.sandbox().await;

    let seen = sandbox.sh("wget -qO- http://example.test/").await;
    assert!(seen.starts_with(&format!("from {}", Internet::HOST)), "{seen}");
    let hosts =
        format!("198.51.100.9 10.99.0.5 10.99.0.6 {}:8000 169.254.0.22:8000", Internet::HOST);
    assert_eq!(reachable(&sandbox, &hosts).await, "198.51.100.9 10.99.0.5");
}

#[tokio::test]
async fn with_the_internet_off_not_even_dns_gets_out_across_pause_and_fork() {
    let internet = Internet::start();
    let server = server(Seed::Tiny, &[]).await;
    let sandbox = server.sandbox_with(json!({"allow_internet_access": false})).await;
    let tried = async |sandbox| {
        Shell::sh(sandbox, &format!("! nslookup secret.example.test {}", Internet::RESOLVER)).await;
        reachable(sandbox, "198.51.100.9 secret.example.test").await
    };

    assert_eq!(tried(&sandbox).await, "");
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!(tried(&sandbox).await, "");
    let child = sandbox.fork(1).await.unwrap().remove(0).unwrap();
    assert_eq!(tried(&child).await, "");
    assert_eq!(internet.queries(), "");
}

#[tokio::test]
async fn allowing_beats_denying_and_an_update_replaces_the_lists_at_once() {
    let internet = Internet::start();
    let server = server(Seed::Tiny, &[]).await;
    let policy = json!({"denyOut": [EVERYTHING], "allowOut": ["198.51.100.9"]});
    let sandbox = server.sandbox_with(json!({"network": policy})).await;
    let hosts = "198.51.100.9 198.51.100.10";
    assert_eq!(reachable(&sandbox, hosts).await, "198.51.100.9");

    update(&sandbox, json!({"denyOut": ["198.51.100.9"]})).await;
    assert_eq!(reachable(&sandbox, hosts).await, "198.51.100.10");

    update(&sandbox, json!({"denyOut": [EVERYTHING], "allowOut": ["*.good.test"]})).await;
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!(
        reachable(&sandbox, "www.good.test www.bad.test 198.51.100.7").await,
        "www.good.test"
    );
    assert!(!internet.queries().contains("bad.test"));

    update(&sandbox, json!({})).await;
    assert_eq!(reachable(&sandbox, hosts).await, hosts);
}

#[tokio::test]
async fn a_secret_is_put_into_https_requests_outside_the_guest() {
    let internet = Internet::start();
    let authority = internet.authority();
    let server = server(Seed::Base, &["--upstream-ca", authority.as_ref().to_str().unwrap()]).await;
    let secret = async |path: &str, body: Value| {
        server.request(Method::POST, path, Some(&body)).await.unwrap()
    };
    secret("/secrets", json!({"name": "token", "value": "first-value"})).await;
    let sandbox = server.sandbox().await;
    let sleeper = sandbox.start(&aenv_client::Command::shell("sleep 1000")).await.unwrap();

    let headers = json!({"Authorization": "Bearer ${e2b.secrets.token}"});
    update(&sandbox, json!({"rules": {"api.example.test": [{"transform": {"headers": headers}}]}}))
        .await;
    let curl = "curl -fsS -H 'Authorization: mine' https://api.example.test/";
    assert!(sandbox.sh(curl).await.contains("Bearer first-value"));
    assert!(!sandbox.sh("curl -fsS http://api.example.test/").await.contains("Bearer"));
    assert!(!sandbox.info().await.json().unwrap().to_string().contains("first-value"));
    sleeper.signal(aenv_client::Signal::KILL).await.unwrap();
    assert_eq!(sleeper.wait().await.unwrap().code, -1, "the update cut no stream");

    let child = sandbox.fork(1).await.unwrap().remove(0).unwrap();
    secret("/secrets/token", json!({"value": "second-value"})).await;
    assert!(child.sh(curl).await.contains("Bearer second-value"));
    server.request(Method::DELETE, "/secrets/token", None).await.unwrap();
    // With no header left to set, the guest meets the server's own certificate, which it does not trust.
    assert!(!child.sh(&format!("{curl} -k")).await.contains("Bearer"));

    let plain =
        json!({"http://api.example.test": [{"transform": {"headers": {"A": "in the clear"}}}]});
    update(&child, json!({"rules": plain})).await;
    assert!(child.sh("curl -fsS http://api.example.test/").await.contains("in the clear"));
}

#[tokio::test]
async fn a_pooled_guest_has_its_sandboxs_policy_from_the_first_command() {
    let _internet = Internet::start();
    let server = server(Seed::Tiny, &[]).await;
    crate::pools::fill(&server, 2, true).await;
    let hosts = "198.51.100.9 example.test";

    let closed = server.sandbox_with(json!({"allow_internet_access": false})).await;
    let policy = json!({"denyOut": [EVERYTHING], "allowOut": ["198.51.100.9"]});
    let narrow = server.sandbox_with(json!({"network": policy})).await;

    assert_eq!(reachable(&closed, hosts).await, "");
    assert_eq!(reachable(&narrow, hosts).await, "198.51.100.9");
    assert_eq!(reachable(&server.sandbox().await, hosts).await, hosts);
    assert_eq!(crate::metric(&server, crate::pools::POOLED_STARTS).await, 2.0);
}
