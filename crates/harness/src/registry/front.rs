//! A token service and a gate before the [`Registry`](super::Registry), which counts what passes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Front {
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
pub struct State {
    /// `user:password` in base64, for which tokens are granted.
    pub login: String,
    /// Clearing it makes every token expire.
    pub tokens: Vec<String>,
    /// Bytes from the registry, counted before they are passed on.
    pub downloaded: u64,
    /// Bytes of requests' bodies.
    pub uploaded: u64,
    /// Requests that found no registry behind the front.
    pub unanswered: u64,
    /// The first line of each request that has passed the gate, such as `GET /v2/a/manifests/1`.
    /// ` ranged` follows if it asked for a part.
    pub requests: Vec<String>,
    /// Requests whose first line has this text are answered with 403.
    pub forbidden: Option<String>,
    /// Requests whose first line has this text wait until it is cleared.
    pub stalled: Option<String>,
    granted: u64,
}

impl Front {
    pub fn start(login: &str) -> Self {
        Self::start_at("127.0.0.1", login)
    }

    /// `host` is an address of the test's namespace.
    pub fn start_at(host: &str, login: &str) -> Self {
        crate::isolate();
        let listener = TcpListener::bind((host, 0)).unwrap();
        let state = Arc::new(Mutex::new(State { login: login.to_owned(), ..State::default() }));
        let front = Self { address: listener.local_addr().unwrap().to_string(), state };
        let serving = front.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let front = serving.clone();
                thread::spawn(move || front.serve(&client));
            }
        });
        front
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// One request for each connection.
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let (mut reader, mut head) = (BufReader::new(client), String::new());
        // A client tries TLS first.
        if !reader.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
            return Ok(());
        }
        while reader.read_line(&mut head)? > 2 {}
        let length = header(&head, "content-length").map_or(0, |length| length.parse().unwrap());
        if let Some(refusal) = self.gate(&head) {
            io::copy(&mut reader.take(length), &mut io::sink())?;
            return client.write_all(refusal.as_bytes());
        }
        let line = head.split(" HTTP/").next().unwrap_or_default();
        let ranged = if header(&head, "range").is_some() { " ranged" } else { "" };
        self.state().requests.push(format!("{line}{ranged}"));
        while self.state().stalled.as_ref().is_some_and(|text| line.contains(text)) {
            thread::sleep(Duration::from_millis(10));
        }
        let connected = TcpStream::connect(super::ADDRESS);
        let mut registry = connected.inspect_err(|_| self.state().unanswered += 1)?;
        write!(registry, "{}\r\nconnection: close\r\n\r\n", head.trim_end())?;
        self.state().uploaded += length;
        io::copy(&mut reader.take(length), &mut registry)?;
        let mut buffer = vec![0; 1 << 16];
        while let read @ 1.. = registry.read(&mut buffer)? {
            self.state().downloaded += read as u64;
            client.write_all(&buffer[..read])?;
        }
        Ok(())
    }

    /// The front's own reply, unless the request may pass.
    fn gate(&self, head: &str) -> Option<String> {
        let reply = |status: &str, header: &str, body: &str| {
            let length = body.len();
            let end = format!("connection: close\r\ncontent-length: {length}\r\n\r\n{body}");
            Some(format!("HTTP/1.1 {status}\r\n{header}{end}"))
        };
        let (mut state, shown) = (self.state(), header(head, "authorization").unwrap_or_default());
        if head.starts_with("GET /token") {
            if shown.strip_prefix("Basic ") != Some(&state.login) {
                return reply("401 Unauthorized", "", "");
            }
            state.granted += 1;
            let rights = if head.contains("pull%2Cpush") { "push" } else { "pull" };
            let token = format!("{}-{rights}", state.granted);
            state.tokens.push(format!("Bearer {token}"));
            return reply("200 OK", "", &format!(r#"{{"token":"{token}"}}"#));
        }
        if state.forbidden.as_ref().zip(head.lines().next()).is_some_and(|(a, b)| b.contains(a)) {
            return reply("403 Forbidden", "", "");
        }
        let reads = head.starts_with("GET") || head.starts_with("HEAD");
        if state.tokens.iter().any(|token| token == shown) && (reads || shown.ends_with("push")) {
            return None;
        }
        let challenge =
            format!("www-authenticate: Bearer realm=\"http://{}/token\"\r\n", self.address);
        reply("401 Unauthorized", &challenge, "")
    }
}

fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = head.lines().filter_map(|line| line.split_once(": "));
    fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}
