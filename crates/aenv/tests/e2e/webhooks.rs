//! Events for a team's webhook.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

use aenv_client::{Client, Method};
use aenv_harness::{Server, eventually, output_of};
use serde_json::{Value, json};

const SECRET: &str = "what signs";

#[derive(Clone, Debug)]
struct Delivery {
    headers: BTreeMap<String, String>,
    body: String,
}

/// Fails the first try of each event.
pub struct Receiver {
    url: String,
    seen: Arc<Mutex<Vec<Delivery>>>,
}

impl Receiver {
    pub fn start(address: &str) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let url = format!("http://{}/hook", listener.local_addr().unwrap());
        let seen = Arc::<Mutex<Vec<Delivery>>>::default();
        let kept = seen.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten().map(BufReader::new) {
                let lines = stream.by_ref().lines().skip(1).map_while(Result::ok);
                let header =
                    |line: String| line.split_once(": ").map(|(a, b)| (a.into(), b.into()));
                let headers: BTreeMap<String, String> = lines.map_while(header).collect();
                let Some(length) = headers.get("content-length") else { continue };
                let mut body = String::new();
                stream.by_ref().take(length.parse().unwrap()).read_to_string(&mut body).unwrap();
                let mut kept = kept.lock().unwrap();
                let status = if kept.iter().any(|it| it.body == body) { 204 } else { 500 };
                kept.push(Delivery { headers, body });
                let _ =
                    write!(stream.get_mut(), "HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n");
            }
        });
        Self { url, seen }
    }

    pub async fn subscribe(&self, client: &Client, mut cli: Command) {
        let secret = json!({"name": "hook", "value": SECRET});
        client.request(Method::POST, "/secrets", Some(&secret)).await.unwrap();
        output_of(cli.args([
            "team",
            "set",
            "default",
            "--webhook",
            &self.url,
            "--webhook-secret=hook",
        ]));
    }

    /// Those that it has accepted, in the order of their times.
    pub fn accepted(&self) -> Vec<Value> {
        let seen = self.seen.lock().unwrap();
        let again = seen
            .iter()
            .enumerate()
            .filter(|(at, it)| seen[..*at].iter().any(|old| old.body == it.body));
        let mut events = Vec::from_iter(again.map(|(_, it)| it.body.parse::<Value>().unwrap()));
        events.sort_by_key(|it| {
            it["timestamp"].as_str().unwrap().parse::<aenv_types::Time>().unwrap()
        });
        events.dedup();
        events
    }
}

#[tokio::test]
async fn events_are_signed_and_tried_again_also_after_a_crash() {
    let mut server = Server::start().await;
    let receiver = Receiver::start("127.0.0.1");
    for (flags, cause) in [
        ("--webhook=http://127.0.0.1/", "--webhook-secret"),
        ("--webhook=http://127.0.0.1/ --webhook-secret=absent", "has no secret"),
        ("--webhook=file:///etc/passwd --webhook-secret=absent", "http or https"),
    ] {
        let refused = server.cli().args(["team", "set", "default"]).args(flags.split(' ')).output();
        let said = String::from_utf8(refused.unwrap().stderr).unwrap();
        assert!(said.contains(cause), "{said}");
    }
    receiver.subscribe(&server, server.cli()).await;
    let sandbox = server.sandbox_with(json!({"metadata": {"run": "a"}})).await;
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    sandbox.kill().await.unwrap();
    server.crash();
    server.restart().await;

    eventually("all are accepted", async || receiver.accepted().len() == 4).await;
    let events = receiver.accepted();
    let kinds = ["created", "paused", "resumed", "ended"].map(|kind| format!("sandbox.{kind}"));
    assert_eq!(json!(Vec::from_iter(events.iter().map(|it| &it["type"]))), json!(kinds));
    let last = &events[3];
    assert_eq!(
        json!([last["sandboxID"], last["cause"], last["metadata"]]),
        json!([sandbox.id(), "killed", {"run": "a"}])
    );
    for Delivery { headers, body } in receiver.seen.lock().unwrap().iter() {
        let signed = format!("{}.{}.{body}", headers["webhook-id"], headers["webhook-timestamp"]);
        let sign = r#"printf %s "$1" | openssl dgst -sha256 -hmac "$0" -binary | base64"#;
        let expected = output_of(Command::new("sh").args(["-c", sign, SECRET, &signed]));
        assert_eq!(headers["webhook-signature"], format!("v1,{}", expected.trim()));
    }
}
