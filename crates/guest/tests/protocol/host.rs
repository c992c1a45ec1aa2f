use std::fs;
use std::net::SocketAddr;

use aenv_types::agent::Usage;
use aenv_types::{SandboxId, TemplateId};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};

use crate::client::{Guest, assert_fault, json_of, sh};
use crate::output::until_blocked;

#[tokio::test]
async fn only_the_one_peer_gets_an_answer() {
    let guest = Guest::new().await;
    assert_eq!(guest.send("GET", "/health", &[], "").await.status(), 204);
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::from(([127, 0, 0, 2], 0))).unwrap();
    let mut stranger = socket.connect(guest.listener.local_addr().unwrap()).await.unwrap();
    let _ = stranger.write_all(b"GET /health HTTP/1.1\r\n\r\n").await;
    assert_eq!(stranger.read(&mut [0; 64]).await.unwrap_or(0), 0);
}

#[tokio::test]
async fn an_init_replaces_the_last_one_and_outlives_the_agent() {
    let mut guest = Guest::new().await;
    let (sandbox, template) = (SandboxId::random(), TemplateId::random());
    guest.init(json!({"env": {"OLD": "x".repeat(500)}})).await;
    guest.init(json!({"identity": {"sandbox": sandbox, "template": template}})).await;
    for _ in 0..2 {
        let outcome = guest.run("echo $E2B_SANDBOX_ID $E2B_TEMPLATE_ID $USER $OLD").await;
        assert_eq!(outcome.stdout, format!("{sandbox} {template} ada\n"));
        guest.restart_agent();
    }
    let refusal = json_of(guest.send("POST", "/aenv/init", &[], "{}").await).await;
    assert_fault(&refusal, 400, "invalid Init");
}

#[tokio::test]
async fn an_init_frees_a_command_from_a_reader_of_before_the_restore() {
    let guest = Guest::new().await;
    let mut dead = guest.start(sh("exec seq 2500000"), &[]).await;
    let pid = dead.pid().await;
    until_blocked(pid).await;
    guest.init(json!({})).await;
    let outcome = guest.connect(json!({"pid": pid})).await.finish().await;
    assert!(outcome.stdout.ends_with("\n2500000\n"));
    assert!(dead.body.collect().await.is_err());
}

#[tokio::test]
async fn a_trusted_certificate_joins_the_bundle_until_it_is_replaced_or_withdrawn() {
    let guest = Guest::new().await;
    let bundle = guest.path("etc/ssl/certs/ca-certificates.crt");
    fs::create_dir_all(bundle.parent().unwrap()).unwrap();
    fs::write(&bundle, "ROOTS\n").unwrap();
    std::os::unix::fs::symlink(&bundle, guest.path("etc/ssl/cert.pem")).unwrap();
    let show = "cat $REQUESTS_CA_BUNDLE $NODE_EXTRA_CA_CERTS /dev/null";
    for name in ["FIRST\n", "SECOND\n"] {
        guest.init(json!({"trust": name})).await;
        assert_eq!(guest.run(show).await.stdout, format!("ROOTS\n{name}{name}"));
    }
    let written = bundle.metadata().unwrap().modified().unwrap();
    guest.init(json!({"trust": "SECOND\n"})).await;
    assert_eq!(bundle.metadata().unwrap().modified().unwrap(), written);
    guest.init(json!({})).await;
    assert_eq!(guest.run(show).await.stdout, "");
    assert_eq!(fs::read_to_string(guest.path("etc/ssl/cert.pem")).unwrap(), "ROOTS\n");
}

#[tokio::test]
async fn without_a_bundle_clients_keep_their_own_roots() {
    let guest = Guest::new().await;
    guest.init(json!({"trust": "ONLY\n"})).await;
    let outcome = guest.run("cat $NODE_EXTRA_CA_CERTS; echo ${REQUESTS_CA_BUNDLE-unset}").await;
    assert_eq!(outcome.stdout, "ONLY\nunset\n");
}

#[tokio::test]
async fn a_tunnel_reaches_either_loopback_and_passes_a_half_close() {
    let guest = Guest::new().await;
    let upgrade = [("connection", "upgrade"), ("upgrade", "tcp")];
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let listener = TcpListener::bind(address).await.unwrap();
        let target = format!("/aenv/tunnel?port={}", listener.local_addr().unwrap().port());
        let response = guest.send("GET", &target, &upgrade, "").await;
        let mut outer = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        let (mut inner, mut heard) = (listener.accept().await.unwrap().0, String::new());
        outer.write_all(b"ping ").await.unwrap();
        outer.shutdown().await.unwrap();
        inner.read_to_string(&mut heard).await.unwrap();
        inner.write_all(b"pong").await.unwrap();
        inner.shutdown().await.unwrap();
        outer.read_to_string(&mut heard).await.unwrap();
        assert_eq!(heard, "ping pong");
    }
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let target = format!("/aenv/tunnel?port={}", closed.local_addr().unwrap().port());
    assert_eq!(guest.send("GET", &target, &upgrade, "").await.status(), 502);
}

#[tokio::test]
async fn usage_lies_within_the_machines_size() {
    let reply = json_of(Guest::new().await.send("GET", "/aenv/usage", &[], "").await).await;
    let usage: Usage = serde_json::from_value(reply).unwrap();
    assert!((0.0..=100.0).contains(&usage.cpu_percent));
    assert!((1..usage.memory_total).contains(&usage.memory_used));
    assert!((1..=usage.disk_total).contains(&usage.disk_used));
}
