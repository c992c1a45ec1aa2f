//! Which server the commands use, and which one `env` gives the SDKs.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use aenv_client::Client;
use aenv_harness::{Seed, Server, Shell, output_of};
use serde_json::json;

use super::mock::Mock;
use super::terminal::Terminal;
use super::{Cli, fails, fed};

#[tokio::test]
async fn a_server_is_found_here_or_by_variables_or_by_what_auth_saved() {
    let mut server = Server::start().await;
    let (url, key, saved) =
        (server.url(), server.key(), server.dir().join("config/aenv/auth.json"));
    let unaided = |args: &[&str]| {
        let mut command = server.aenv(args);
        command.env_remove("AENV_DATA_DIR");
        command
    };
    assert!(output_of(&mut unaided(&["auth"])).contains("from this machine"));
    let mut told = unaided(&["auth"]);
    told.env("AENV_URL", url).env("AENV_API_KEY", &key).env("http_proxy", "http://127.0.0.1:9");
    assert!(output_of(&mut told).contains("from AENV_URL"));
    fails(told.env("AENV_API_KEY", "e2b_0"), 1, "the API key is wrong");

    assert_eq!(fed(&mut unaided(&["auth", url]), b"e2b_0\n").status.code(), Some(1));
    assert!(!saved.exists());
    assert!(fed(&mut unaided(&["auth", url]), key.as_bytes()).status.success());
    assert!(output_of(&mut unaided(&["auth"])).contains("from aenv auth"));
    assert!(server.ok(&["auth"]).contains("from this machine"));
    server.ok(&["auth", "--forget"]);
    assert!(!saved.exists());

    let mut terminal = Terminal::with(unaided(&["auth", url]));
    terminal.shows("API key for").await;
    terminal.press(&format!("{key}\r"));
    assert!(!terminal.shows("saved the key").await.contains(&key));
    assert!(terminal.is_as_it_was());
    assert_eq!(fs::metadata(&saved).unwrap().permissions().mode() & 0o777, 0o600);

    let other = Mock::start(|_| json!([]));
    fails(server.aenv(&["list"]).env("AENV_URL", &other.url), 1, "there is no API key for");
    assert_eq!(other.requests(), [""; 0]);
    fails(server.aenv(&["list"]).env("AENV_URL", "here").env("AENV_API_KEY", "k"), 1, "write http");

    let mut by_saved = unaided(&["list"]);
    server.stop();
    fails(&mut by_saved, 1, "cannot reach the server at");
    server.fails(&["list"], 1, "hint: start one with `sudo aenv serve`");
}

/// The `E2B_` and certificate variables of a shell that has read `aenv env`.
fn exported(server: &Server) -> Vec<String> {
    let stale = [("E2B_SANDBOX_URL", "http://stale.test"), ("E2B_DEBUG", "true")];
    let lines = output_of(server.aenv(&["env"]).envs(stale));
    let mut shell = std::process::Command::new("/bin/sh");
    let script = format!("{lines}/usr/bin/env -u PWD | /usr/bin/sort");
    output_of(shell.env_clear().envs(stale).args(["-c", &script])).lines().map(Into::into).collect()
}

#[tokio::test]
async fn env_sends_every_kind_of_traffic_to_a_plain_server() {
    let server = Server::start().await;
    let expected = [
        &format!("E2B_API_KEY={}", server.key()),
        "E2B_API_URL=http://127.0.0.1:8000",
        "E2B_DOMAIN=localhost:8000",
        "E2B_SANDBOX_URL=http://127.0.0.1:8000",
        "E2B_VOLUME_API_URL=http://127.0.0.1:8000",
    ];
    assert_eq!(exported(&server), expected);
}

#[tokio::test]
async fn a_server_with_a_domain_is_used_over_https() {
    let server = Server::with(Seed::Tiny, &["--domain", "sbx.localhost"]).await;
    let (url, authority) = ("https://api.sbx.localhost:8000", server.dir().join("ca.crt"));
    let expected = [
        &format!("E2B_API_KEY={}", server.key()),
        &format!("E2B_API_URL={url}"),
        "E2B_DOMAIN=sbx.localhost:8000",
        &format!("E2B_VOLUME_API_URL={url}"),
        &format!("NODE_EXTRA_CA_CERTS={}", authority.display()),
        &format!("SSL_CERT_FILE={}", authority.display()),
    ];
    assert_eq!(exported(&server), expected);

    let client = Client::new(url, &server.key()).unwrap();
    let client = client.with_root(fs::read(&authority).unwrap()).unwrap();
    let sandbox = client.create("tiny", json!({})).await.unwrap();
    sandbox.write_file("/a file", "over TLS").await.unwrap();
    assert_eq!(sandbox.sh("cat '/a file'").await, "over TLS");

    let mut exec = server.aenv(&["exec", sandbox.id(), "cat", "/a file"]);
    exec.env("AENV_URL", url).env("AENV_API_KEY", server.key());
    fails(&mut exec, 125, "hint: set SSL_CERT_FILE");
    assert_eq!(output_of(exec.env("SSL_CERT_FILE", &authority)), "over TLS");
}
