//! Clients that send too much, too slowly, or in the clear.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use aenv_harness::{Seed, Server, eventually};

fn send(text: &str) -> TcpStream {
    let mut stream = TcpStream::connect("127.0.0.1:8000").unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    // The server may refuse before it has read all.
    let _ = stream.write_all(text.as_bytes());
    stream
}

/// The start of the reply, or nothing if the server closes the connection without one.
fn reply(mut stream: &TcpStream) -> String {
    let mut bytes = [0; 4096];
    let length = stream.read(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes[..length]).into_owned()
}

#[tokio::test]
async fn too_much_is_refused_at_once_and_too_slow_is_cut_off() {
    let server = Server::with(Seed::Tiny, &["--client-timeout", "2"]).await;
    let head = |line: &str, length: u64| {
        let key = server.key();
        format!(
            "{line} HTTP/1.1\r\nhost: a\r\nx-api-key: {key}\r\ncontent-length: {length}\r\n\r\n"
        )
    };
    let kept = send("GET /health HTTP/1.1\r\nhost: a\r\n\r\n");
    assert!(reply(&kept).starts_with("HTTP/1.1 200"));

    let cases = [
        (head("POST /sandboxes", 3 << 20), "HTTP/1.1 413"),
        (head("PUT /aenv/v1/contexts/a", 1 << 40), "HTTP/1.1 413"),
        (format!("GET /health HTTP/1.1\r\na: {}\r\n\r\n", "a".repeat(300 << 10)), "HTTP/1.1 431"),
        (format!("GET /health HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(101)), "HTTP/1.1 431"),
        (head("POST /sandboxes", 10) + "{", "HTTP/1.1 408"),
        (head("PUT /aenv/v1/contexts/a", 10_000) + "a", "sent nothing for 2 s"),
        (head("POST /aenv/v1/imports", 10_000) + "a", "sent nothing for 2 s"),
    ];
    let silent = ["", "GET /health HTTP/1.1\r\nhost"].map(send);
    for (stream, wanted) in cases.map(|(text, wanted)| (send(&text), wanted)) {
        let said = reply(&stream);
        assert!(said.contains(wanted), "{wanted}: {said}");
    }
    assert_eq!(silent.each_ref().map(reply), ["", ""]);

    // A connection that has asked once may then rest.
    (&kept).write_all(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
    assert!(reply(&kept).starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn a_connection_outlives_a_request_that_is_refused_before_its_body_has_come() {
    let _server = Server::start().await;
    let stream = send("POST /sandboxes HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n");
    assert!(reply(&stream).starts_with("HTTP/1.1 401"));

    (&stream).write_all(b"{}GET /health HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();

    assert!(reply(&stream).starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn connections_and_uploads_beyond_their_number_are_turned_away() {
    let server = Server::with(Seed::Tiny, &["--max-connections", "200"]).await;
    let key = server.key();
    let upload = format!(
        "PUT /aenv/v1/contexts/a HTTP/1.1\r\nx-api-key: {key}\r\nexpect: 100-continue\r\ncontent-length: 9\r\n\r\n"
    );
    let uploads = Vec::from_iter((0..128).map(|_| send(&upload)));
    assert!(uploads.iter().all(|upload| reply(upload).starts_with("HTTP/1.1 100")));
    let one_more = send(&upload);
    assert!(reply(&one_more).starts_with("HTTP/1.1 429"));

    let idle = Vec::from_iter((0..72).map(|_| send("")));
    assert!(reply(&send("")).starts_with("HTTP/1.1 503"));
    drop((uploads, idle));
    eventually("there is room again", async || server.info().await.is_ok()).await;
}

#[tokio::test]
async fn plain_http_off_loopback_needs_its_flag() {
    let server = Server::start().await;
    let output = server.cli().args(["serve", "--listen", "0.0.0.0:0"]).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && said.contains("--allow-plain-http"), "{said}");
}
