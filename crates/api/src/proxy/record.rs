//! Notes commands, their last output and their ends in a sandbox's history as they pass. The host
//! keeps it, so it outlives the guest, and the guest cannot take anything back.

use std::sync::atomic::{AtomicU64, Ordering};

use aenv_control::{CommandLog, Live};
use aenv_types::commands::{COMMANDS_PATH, Job, Outcome, Progress};
use aenv_types::history::{Command, Handle, MOST_OUTPUT_BYTES};
use aenv_types::now;
use aenv_types::sandbox::Journal;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use base64::prelude::*;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use aenv_types::connect::{self, Data, End, Event, Failure, Message};

const START_PATH: &str = "/process.Process/Start";
const CONNECT_PATH: &str = "/process.Process/Connect";
/// The agent's replies about a job are shorter.
pub(super) const MOST_REPLY_BYTES: usize = 1 << 20;
const MOST_KEY_BYTES: usize = 128;

/// Whether the request's body is a command.
pub(super) fn starts_command(head: &Parts) -> bool {
    let path = head.uri.path();
    path == START_PATH || head.method == Method::PUT && path.starts_with(COMMANDS_PATH)
}

/// Follows one request and its reply.
pub(super) struct Recorder {
    command_log: CommandLog,
    handle: Option<Handle>,
    /// Present if this request starts a process.
    request: Option<u64>,
    starts: bool,
    reply: Vec<u8>,
}

#[derive(Deserialize)]
struct Start {
    process: Process,
}

#[derive(Deserialize)]
struct Process {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
}

/// The last of some base64 as text, and how many bytes all of it holds.
fn last_of(encoded: &str) -> (String, usize) {
    let skipped = (encoded.len() / 4).saturating_sub(MOST_OUTPUT_BYTES / 3 + 2);
    let bytes = BASE64_STANDARD.decode(&encoded.as_bytes()[4 * skipped..]).unwrap_or_default();
    (String::from_utf8_lossy(&bytes).into_owned(), 3 * skipped + bytes.len())
}

fn asked_user(headers: &HeaderMap) -> Option<String> {
    let login = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Basic ")?;
    let login = String::from_utf8(BASE64_STANDARD.decode(login).ok()?).ok()?;
    Some(login.strip_suffix(':').unwrap_or(&login).to_owned()).filter(|user| !user.is_empty())
}

impl Recorder {
    /// `None` for a request that is not about a command. `body` is that of one which starts any.
    pub fn begin(live: &Live, head: &Parts, body: &[u8]) -> Option<Self> {
        static REQUESTS: AtomicU64 = AtomicU64::new(0);
        let path = head.uri.path();
        let (handle, request) = match path.strip_prefix(COMMANDS_PATH) {
            Some(key) => {
                let key = percent_decode_str(key).decode_utf8().ok()?.into_owned();
                (Some(Handle::Key(Some(key).filter(|key| key.len() <= MOST_KEY_BYTES)?)), None)
            }
            None if path == START_PATH => (None, Some(REQUESTS.fetch_add(1, Ordering::Relaxed))),
            None if path == CONNECT_PATH => (None, None),
            None => return None,
        };
        let starts = starts_command(head);
        let recorder =
            Self { command_log: live.command_log(), handle, request, starts, reply: Vec::new() };
        if starts {
            recorder.note_start(live, head, body)?;
        }
        Some(recorder)
    }

    /// Variables often hold secrets, and are left out.
    fn note_start(&self, live: &Live, head: &Parts, body: &[u8]) -> Option<()> {
        let (command, user, session) = if self.request.is_some() {
            let Start { process: Process { cmd, args } } =
                serde_json::from_slice(connect::take(&mut &*body, usize::MAX).ok()??.1).ok()?;
            let line = format!("{cmd} {}", args.join(" "));
            live.log(&[Journal::COMMAND, &line].concat());
            let script = line.strip_prefix("/bin/bash -l -c ").filter(|_| args.len() == 3);
            let words = [&cmd].into_iter().chain(&args).map(String::as_str);
            let command = script.map(str::to_owned).or_else(|| shlex::try_join(words).ok());
            (command.unwrap_or(line), asked_user(&head.headers), None)
        } else {
            let Job { command, shell, session, .. } = serde_json::from_slice(body).ok()?;
            live.log(&[Journal::COMMAND, &command].concat());
            (command, shell.and_then(|shell| shell.user), session)
        };
        let user = user.or_else(|| session.is_none().then(|| live.default_user.to_string()));
        self.command_log.note(Command { command: Some(command), user, session, ..self.news() });
        Some(())
    }

    fn news(&self) -> Command {
        Command { request: self.request, ..Command::news_of(self.handle.clone()) }
    }

    /// Takes whole frames of a stream.
    pub fn frames(&mut self, mut frames: &[u8]) {
        while let Ok(Some((_, frame))) = connect::take(&mut frames, usize::MAX) {
            self.frame(serde_json::from_slice(frame).unwrap_or_default());
        }
    }

    fn frame(&mut self, Message { event, error }: Message) {
        let news = match (event, error) {
            (Event { start: Some(connect::Start { pid }), .. }, _) if self.handle.is_none() => {
                self.handle = Some(Handle::Pid(pid));
                self.news()
            }
            _ if self.handle.is_none() && !self.starts => return,
            (Event { data: Some(Data::Stdout(text) | Data::Pty(text)), .. }, _) => {
                Command { stdout: last_of(&text).0, ..self.news() }
            }
            (Event { data: Some(Data::Stderr(text)), .. }, _) => {
                Command { stderr: last_of(&text).0, ..self.news() }
            }
            (Event { end: Some(End { code, error, .. }), .. }, _) => Command {
                ended_at: Some(now()),
                exit_code: Some(code),
                error: error.filter(|error| !error.starts_with("exit status")),
                ..self.news()
            },
            // Once it has started, this is about the stream, and the command may run on.
            (_, Some(failure)) if self.handle.is_none() => self.failed(failure),
            _ => return,
        };
        self.command_log.note(news);
    }

    fn failed(&self, Failure { message, .. }: Failure) -> Command {
        Command { ended_at: Some(now()), error: Some(message), ..self.news() }
    }

    /// Takes the next part of a reply that has `length` bytes in all.
    pub fn part(&mut self, part: &[u8], length: usize) {
        if length > MOST_REPLY_BYTES {
            return;
        }
        self.reply.extend_from_slice(part);
        if self.reply.len() < length {
            return;
        }
        let reply = std::mem::take(&mut self.reply);
        if let Ok(progress) = serde_json::from_slice(&reply) {
            self.command_log.note(self.progressed(progress));
        } else if let (true, Ok(failure)) = (self.starts, serde_json::from_slice(&reply)) {
            self.command_log.note(self.failed(failure));
        }
    }

    fn progressed(&self, Progress { stdout, stderr, end }: Progress) -> Command {
        let [(stdout, out), (stderr, err)] = [stdout, stderr].map(|piece| {
            let (text, length) = last_of(&piece.data);
            (text, if length == 0 { 0 } else { piece.offset.saturating_add(length) })
        });
        let error = end.as_ref().and_then(|end| match end.outcome {
            Outcome::Exited => None,
            Outcome::TimeLimit => Some("it reached its time limit".into()),
            Outcome::OutOfMemory => Some("out of memory".into()),
            Outcome::Stopped => Some("it was stopped".into()),
        });
        let (ended_at, exit_code) = end.map(|end| (now(), end.exit_code)).unzip();
        Command { stdout, stderr, offsets: [out, err], ended_at, exit_code, error, ..self.news() }
    }
}
