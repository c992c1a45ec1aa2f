//! Reaching a guest's own servers, and the server's own TLS.

use std::fs;
use std::path::Path;
use std::process::Command;

use aenv_client::{Event, Sandbox};
use aenv_harness::{Internet, Seed, Server, eventually, output_of};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::http;
use crate::replies::AsJson;

/// Writes `NAME.crt` and `NAME.key`, self-signed, for `*.sandbox.test`.
fn certificate(dir: &Path, name: &str) {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName=DNS:*.sandbox.test -keyout {name}.key -out {name}.crt"
    );
    output_of(Command::new("openssl").args(arguments.split_whitespace()).current_dir(dir));
}

async fn serving(server: &Server, network: Value) -> Sandbox {
    let sandbox = server.sandbox_with(json!({"network": network})).await;
    let dir = tempfile::tempdir().unwrap();
    certificate(dir.path(), "site");
    for name in ["site.crt", "site.key"] {
        sandbox.write_file(name, fs::read(dir.path().join(name)).unwrap()).await.unwrap();
    }
    let python = aenv_client::Command::new("python3", ["-c", include_str!("guest_server.py")]);
    assert!(matches!(
        sandbox.start(&python).await.unwrap().next().await.unwrap(),
        Event::Stdout(_)
    ));
    sandbox
}

fn get(server: &Server, sandbox: &Sandbox, port: u16, path: &str) -> RequestBuilder {
    http()
        .get(format!("{}{path}", server.url()))
        .header("host", format!("{port}-{}.localhost:8000", sandbox.id()))
}

async fn text(request: RequestBuilder) -> (u16, String) {
    let reply = request.send().await.unwrap();
    (reply.status().as_u16(), reply.text().await.unwrap())
}

/// Over HTTPS to this machine, whatever the host's name. The last line is the version of HTTP.
fn curl(authority: &Path, host: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args([
        "-fsS",
        "--noproxy",
        "*",
        "--connect-to",
        "::127.0.0.1:",
        "-w",
        "\n%{http_version}",
        "--cacert",
    ]);
    curl.arg(authority).arg(format!("https://{host}:8000/health"));
    curl
}

#[tokio::test]
async fn any_port_is_reached_by_name_or_headers_with_streams_and_websockets() {
    let server = Server::with(Seed::Base, &["--domain", "sandbox.test"]).await;
    let sandbox = serving(&server, json!({"httpsPorts": [8003]})).await;

    for port in [8001, 8002, 8003] {
        let (_, seen) = text(get(&server, &sandbox, port, "/a?b=c")).await;
        assert!(
            seen.starts_with("/a?b=c\n")
                && seen.contains(&format!("host: {port}-{}.", sandbox.id())),
            "{seen}"
        );
    }
    let mut bare = Command::new("curl");
    bare.args(["-fsS", "--noproxy", "*", "-H", &format!("Host: 8001-{}.localhost", sandbox.id())]);
    let seen = output_of(
        bare.args(["/?q=\"x\"", "/?q=<b>"].map(|target| format!("{}{target}", server.url()))),
    );
    assert!(seen.starts_with("/?q=%22x%22\n") && seen.contains("/?q=%3cb%3e\n"), "{seen}");
    let by_headers = http()
        .get(server.url())
        .header("e2b-sandbox-id", sandbox.id())
        .header("e2b-sandbox-port", "8001");
    let (status, seen) = text(
        by_headers.header("x-access-token", sandbox.token()).header("x-api-key", "the-apps-own"),
    )
    .await;
    assert!(
        status == 200 && !seen.contains(sandbox.token()) && seen.contains("the-apps-own"),
        "{seen}"
    );
    let host = format!("8001-{}.sandbox.test", sandbox.id());
    let seen = output_of(curl(&server.dir().join("ca.crt"), &host).args([
        "-H",
        "cookie: a=1",
        "-H",
        "cookie: b=2",
    ]));
    assert!(seen.contains("cookie: a=1; b=2") && seen.ends_with("\n2"), "{seen}");
    let (status, said) = text(get(&server, &sandbox, 9, "/")).await;
    assert!(status == 502 && said.contains("port is not open"), "{said}");

    let upgrade = get(&server, &sandbox, 8002, "/")
        .header("connection", "Upgrade")
        .header("upgrade", "websocket");
    let mut socket = upgrade.send().await.unwrap().upgrade().await.unwrap();
    socket.write_u32(0x8102_6869).await.unwrap();
    assert_eq!(socket.read_u32().await.unwrap(), 0x8102_6869);
    let mut endless = get(&server, &sandbox, 8001, "/endless").send().await.unwrap();
    assert_eq!(endless.chunk().await.unwrap().unwrap(), "first");

    sandbox.kill().await.unwrap();
    assert!(endless.chunk().await.is_err());
    assert!(socket.read_u8().await.is_err());
    let (status, said) = text(get(&server, &sandbox, 8001, "/")).await;
    assert!(status == 502 && said.contains("was not found"), "{said}");
}

#[tokio::test]
async fn private_ports_need_their_token_and_can_mask_the_host_and_hide_loopback() {
    let server = Server::with(Seed::Base, &[]).await;
    let network = json!({"allowPublicTraffic": false, "maskRequestHost": "app.test:${PORT}", "exposeLocalhostPorts": false});
    let sandbox = serving(&server, network).await;
    let token =
        sandbox.info().await.json().unwrap()["trafficAccessToken"].as_str().unwrap().to_owned();
    let with = |sandbox, port, token: &str| {
        text(get(&server, sandbox, port, "/").header("e2b-traffic-access-token", token))
    };

    assert_eq!(text(get(&server, &sandbox, 8001, "/")).await.0, 403);
    assert_eq!(with(&sandbox, 8001, sandbox.token()).await.0, 403);
    let (_, seen) = with(&sandbox, 8001, &token).await;
    assert!(
        seen.contains("\nhost: app.test:8001") && seen.contains("x-forwarded-host: 8001-"),
        "{seen}"
    );
    assert!(!seen.contains(&token));
    assert_eq!(with(&sandbox, 8002, &token).await.0, 502);
    let child = sandbox.fork(1).await.unwrap().remove(0).unwrap();
    assert_eq!(with(&child, 8001, &token).await.0, 403);
}

#[tokio::test]
async fn the_operators_certificate_is_read_again_when_it_changes() {
    let _internet = Internet::start();
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str| dir.path().join(name);
    certificate(dir.path(), "old");
    certificate(dir.path(), "new");
    let (crt, key) = (file("old.crt"), file("old.key"));
    let tls = ["--tls-cert", crt.to_str().unwrap(), "--tls-key", key.to_str().unwrap()];
    let _server = Server::with(
        Seed::Tiny,
        &[&["--domain", "sandbox.test", "--listen", "0.0.0.0:8000"][..], &tls].concat(),
    )
    .await;
    let trusts =
        |name: &str| curl(&file(name), "api.sandbox.test").output().unwrap().status.success();
    assert!(trusts("old.crt") && !trusts("new.crt"));

    fs::copy(file("new.key"), key).unwrap();
    fs::copy(file("new.crt"), crt).unwrap();
    eventually("the new certificate is served", async || trusts("new.crt")).await;

    let (status, said) = text(http().get(format!("http://{}:8000/health", Internet::HOST))).await;
    assert!(status == 400 && said.contains("HTTPS"), "{said}");
}
