//! An agent with a directory for its image, and a client for it.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use aenv_guest::agent::{Settings, serve};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub const PATIENCE: Duration = Duration::from_secs(20);

pub struct Guest {
    pub root: TempDir,
    memory: File,
    pub listener: TcpListener,
}

impl Guest {
    /// Its image has `root` and `ada`, and `ada` is the default user.
    pub async fn new() -> Self {
        let (root, memory) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let guest = Self { root, memory, listener };
        let (root, home) = (guest.path("").display().to_string(), guest.home(""));
        fs::create_dir(guest.path("etc")).unwrap();
        fs::create_dir(&home).unwrap();
        std::os::unix::fs::chown(&home, Some(1500), Some(1600)).unwrap();
        let passwd = format!("root:x:0:0::{root}:\nada:x:1500:1600::{root}ada:/bin/sh\n");
        fs::write(guest.path("etc/passwd"), passwd).unwrap();
        let group = "root:x:0:\nstaff:x:1600:\nwheel:x:1700:bob,ada\nother:x:1800:adam\n";
        fs::write(guest.path("etc/group"), group).unwrap();
        guest.serve();
        guest.init(json!({})).await;
        guest
    }

    fn serve(&self) {
        let settings = Settings {
            listener: self.listener.try_clone().unwrap(),
            peer: Ipv4Addr::LOCALHOST.into(),
            root: self.root.path().into(),
            memory: self.memory.try_clone().unwrap(),
            machine: None,
            password: None,
        };
        std::thread::spawn(|| serve(settings, || {}).unwrap());
    }

    pub fn restart_agent(&mut self) {
        self.stop();
        self.listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        self.serve();
    }

    fn stop(&self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn home(&self, name: &str) -> PathBuf {
        self.path("ada").join(name).components().collect()
    }

    /// `changes` holds fields of the Init or of its defaults.
    pub async fn init(&self, changes: Value) {
        let mut init = json!({
            "restored": true, "unix_nanos": 0, "entropy": vec![0; 32],
            "defaults": {"user": "ada", "env": {}},
        });
        for (name, value) in changes.as_object().unwrap() {
            let is_default = ["user", "workdir", "env"].contains(&name.as_str());
            *(if is_default { &mut init["defaults"][name] } else { &mut init[name] }) =
                value.clone();
        }
        assert_eq!(self.send("POST", "/aenv/init", &[], init.to_string()).await.status(), 204);
    }

    pub async fn send(
        &self,
        method: &str,
        target: &str,
        headers: Headers<'_>,
        body: impl Into<Bytes>,
    ) -> Response<Incoming> {
        let stream = TcpStream::connect(self.listener.local_addr().unwrap()).await.unwrap();
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection.with_upgrades());
        let mut request = Request::builder().method(method).uri(target);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let response = sender.send_request(request.body(Full::new(body.into())).unwrap());
        tokio::time::timeout(PATIENCE, response).await.unwrap().unwrap()
    }

    /// Gives the reply or the error.
    pub async fn unary(&self, method: &str, message: Value) -> Value {
        let headers = [("content-type", "application/json")];
        let response = self.send("POST", method, &headers, message.to_string()).await;
        let (succeeded, reply) = (response.status() == 200, json_of(response).await);
        assert_eq!(succeeded, reply.get("code").is_none(), "{reply}");
        reply
    }

    pub async fn process(&self, method: &str, message: Value) -> Value {
        self.unary(&format!("/process.Process/{method}"), message).await
    }

    pub async fn filesystem(&self, method: &str, message: Value) -> Value {
        self.unary(&format!("/filesystem.Filesystem/{method}"), message).await
    }

    pub async fn stream(&self, method: &str, headers: Headers<'_>, messages: &[Value]) -> Stream {
        let mut body = Vec::new();
        for message in messages.iter().map(Value::to_string) {
            body.push(0);
            body.extend(u32::try_from(message.len()).unwrap().to_be_bytes());
            body.extend(message.bytes());
        }
        let headers = [&[("content-type", "application/connect+json")], headers].concat();
        let response = self.send("POST", method, &headers, body).await;
        assert_eq!(response.status(), 200);
        Stream { body: response.into_body(), unread: Vec::new() }
    }

    pub async fn start(&self, request: Value, headers: Headers<'_>) -> Stream {
        self.stream("/process.Process/Start", headers, &[request]).await
    }

    pub async fn connect(&self, selector: Value) -> Stream {
        self.stream("/process.Process/Connect", &[], &[json!({"process": selector})]).await
    }

    pub async fn run(&self, script: &str) -> Outcome {
        self.start(sh(script), &[]).await.finish().await
    }

    pub async fn is_running(&self, pid: u64) -> bool {
        let list = self.process("List", json!({})).await;
        list["processes"].as_array().unwrap().iter().any(|process| process["pid"] == pid)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.stop();
    }
}

pub fn sh(script: &str) -> Value {
    json!({"process": {"cmd": "sh", "args": ["-c", script]}})
}

pub fn encode(text: &str) -> String {
    STANDARD.encode(text)
}

pub async fn bytes_of(response: Response<Incoming>) -> Bytes {
    response.into_body().collect().await.unwrap().to_bytes()
}

pub async fn json_of(response: Response<Incoming>) -> Value {
    serde_json::from_slice(&bytes_of(response).await).unwrap()
}

pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "the condition never held");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[track_caller]
pub fn assert_fault(fault: &Value, code: impl Into<Value>, words: &str) {
    assert_eq!(fault["code"], code.into(), "{fault}");
    assert!(fault["message"].as_str().unwrap().contains(words), "{fault}");
}

pub struct Stream {
    pub body: Incoming,
    unread: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
    pub pty: String,
    pub end: Value,
    pub error: Value,
}

impl Stream {
    /// The next message, or the one that ends the stream as an `Err`.
    pub async fn next(&mut self) -> Result<Value, Value> {
        loop {
            if let Some(&[flags, a, b, c, d]) = self.unread.first_chunk() {
                let end = 5 + u32::from_be_bytes([a, b, c, d]) as usize;
                if let Some(message) = self.unread.get(5..end) {
                    let message = serde_json::from_slice(message).unwrap();
                    self.unread.drain(..end);
                    return if flags == 2 { Err(message) } else { Ok(message) };
                }
            }
            let frame = tokio::time::timeout(PATIENCE, self.body.frame()).await.unwrap();
            self.unread.extend_from_slice(&frame.unwrap().unwrap().into_data().unwrap());
        }
    }

    pub async fn pid(&mut self) -> u64 {
        self.next().await.unwrap()["event"]["start"]["pid"].as_u64().unwrap()
    }

    pub async fn finish(mut self) -> Outcome {
        let mut outcome = Outcome::default();
        loop {
            let event = match self.next().await {
                Ok(mut message) => message["event"].take(),
                Err(last) => return Outcome { error: last["error"].clone(), ..outcome },
            };
            assert!(outcome.end.is_null(), "{event} came after the end event");
            outcome.end = event["end"].clone();
            let Outcome { stdout, stderr, pty, .. } = &mut outcome;
            for (name, text) in [("stdout", stdout), ("stderr", stderr), ("pty", pty)] {
                let bytes = STANDARD.decode(event["data"][name].as_str().unwrap_or("")).unwrap();
                text.push_str(&String::from_utf8(bytes).unwrap());
            }
        }
    }
}
