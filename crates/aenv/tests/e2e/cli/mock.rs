//! A server that says what a real one would not, or not on demand.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use aenv_harness::{binary, isolate};
use serde_json::Value;
use tempfile::TempDir;

use super::Cli;

pub struct Mock {
    pub url: String,
    /// The configuration of the user, and of Docker.
    pub home: TempDir,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `answer` is given each request whole, as text.
    pub fn start(answer: impl Fn(&str) -> Value + Send + 'static) -> Self {
        isolate();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&requests);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let (mut reader, mut request) = (BufReader::new(&stream), String::new());
                while reader.read_line(&mut request).is_ok_and(|length| length > 2) {}
                let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
                let length = length.map_or(0, |length| length.parse().unwrap());
                let _ = reader.take(length).read_to_string(&mut request);
                let body = answer(&request);
                seen.lock().unwrap().push(request);
                let _ = write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}\n");
            }
        });
        Self { url, home: tempfile::tempdir().unwrap(), requests }
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

impl Cli for Mock {
    fn aenv(&self, args: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command.env_clear().env("HOME", self.home.path()).env("AENV_URL", &self.url);
        command.env("AENV_API_KEY", "mock").args(args).stdin(Stdio::null());
        command
    }
}
