//! Commands in a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::*;
use reqwest::{RequestBuilder, Response, StatusCode, header};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Error, Refusal, Result, Sandbox};
use aenv_types::connect::{self, Contained, Data, Decoder, End, Message, Position, Reading, Start};

/// Under the minute after which proxies commonly drop a silent connection.
const KEEPALIVE_SECONDS: u32 = 50;
const MOST_FRAME_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct Command {
    pub program: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// Gives it a terminal, on which its input and both outputs then are.
    pub pty: Option<Size>,
    /// Without it, and without a terminal, it reads from `/dev/null`.
    pub stdin: bool,
    pub tag: Option<String>,
    /// It is killed after this long.
    pub timeout: Option<Duration>,
    /// Makes it a process of a Docker container.
    pub container: Option<Contained>,
}

impl Command {
    pub fn new(program: &str, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Self { program: program.to_owned(), args, ..Self::default() }
    }

    /// As E2B's SDKs run a script. An image without bash gets its `sh`.
    pub fn shell(script: &str) -> Self {
        Self::new("/bin/bash", ["-l", "-c", script])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

/// A signal, by the number that it has in Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Signal(pub u8);

impl Signal {
    pub const KILL: Self = Self(9);
    pub const TERM: Self = Self(15);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Pty(Vec<u8>),
    End(End),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Output {
    /// -1 if a signal ended it.
    pub code: i32,
    /// Its standard output, or all that it wrote to its terminal.
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub error: Option<String>,
}

impl Sandbox {
    /// Runs [`Command::shell`] to its end, in one request. Its failure is not an error.
    pub async fn run(&self, script: &str) -> Result<Output> {
        self.start(&Command::shell(script)).await?.wait().await
    }

    pub async fn start(&self, command: &Command) -> Result<Process> {
        let Command { program, args, env, cwd, user, pty, stdin, tag, timeout, container } =
            command;
        let mut request = self.rpc("/process.Process/Start", user.as_deref());
        if let Some(timeout) = timeout {
            request = request.header("connect-timeout-ms", timeout.as_millis().max(1).to_string());
        }
        let message = json!({
            "process": {"cmd": program, "args": args, "envs": env, "cwd": cwd},
            "pty": pty.map(|size| json!({"size": size})),
            "stdin": stdin,
            "tag": tag,
            "container": container,
        });
        self.follow(request, &message).await
    }

    /// Follows a command that is running, or that ended in the last 30 seconds.
    pub async fn attach(&self, pid: u32) -> Result<Process> {
        let message = json!({"process": {"pid": pid}});
        self.follow(self.rpc("/process.Process/Connect", None), &message).await
    }

    /// As [`Self::attach`], with numbered events. A container's main process is found until the next starts.
    pub async fn read_process(&self, pid: u32, reading: Reading) -> Result<Process> {
        let message = json!({"process": {"pid": pid}, "reading": reading});
        self.follow(self.rpc("/process.Process/Connect", None), &message).await
    }

    pub fn process(&self, pid: u32) -> ProcessHandle {
        ProcessHandle { sandbox: self.clone(), pid }
    }

    async fn follow(&self, request: RequestBuilder, message: &Value) -> Result<Process> {
        let request = request
            .header(header::CONTENT_TYPE, connect::CONTENT_TYPE)
            .header("keepalive-ping-interval", KEEPALIVE_SECONDS)
            .body(connect::frame(0, message.to_string().as_bytes()));
        let response = self.client.send(request).await?;
        let mut stream = Stream { response, decoder: Decoder::default() };
        let connect::Event { start, at, .. } = stream.next().await?;
        let Start { pid } = start.ok_or_else(|| Error::reply("it names no process"))?;
        Ok(Process { handle: self.process(pid), stream, end: None, at: at.unwrap_or_default() })
    }
}

#[derive(Debug)]
struct Stream {
    response: Response,
    decoder: Decoder,
}

impl Stream {
    async fn next(&mut self) -> Result<connect::Event> {
        let early = || Error::reply("it ended before the command did");
        loop {
            let Some((flags, json)) = self.decoder.pop(MOST_FRAME_BYTES).map_err(Error::reply)?
            else {
                let chunk = self.response.chunk().await.map_err(Error::broken)?;
                self.decoder.push(&chunk.ok_or_else(early)?);
                continue;
            };
            let Message { event, error } = serde_json::from_slice(json).map_err(Error::reply)?;
            if flags & connect::END == 0 {
                return Ok(event);
            }
            let connect::Failure { code, message } = error.ok_or_else(early)?;
            return Err(
                Refusal::of(StatusCode::OK, &json!({"code": code, "message": message})).into()
            );
        }
    }
}

/// A command and its output. Dropping it leaves the command running.
#[derive(Debug)]
pub struct Process {
    handle: ProcessHandle,
    stream: Stream,
    end: Option<End>,
    at: Position,
}

impl Process {
    /// The position of the latest event, if its events are numbered.
    pub fn position(&self) -> Position {
        self.at
    }

    /// Gives `End` last, and again if it is called again. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Event> {
        let decode = |text| BASE64_STANDARD.decode(text).map_err(Error::reply);
        loop {
            if let Some(end) = &self.end {
                // Only a connection whose reply was read to its end is used again.
                while let Ok(Some(_)) = self.stream.response.chunk().await {}
                return Ok(Event::End(end.clone()));
            }
            let connect::Event { data, end, at, .. } = self.stream.next().await?;
            (self.end, self.at) = (end, at.unwrap_or(self.at));
            match data {
                Some(Data::Stdout(text)) => return decode(text).map(Event::Stdout),
                Some(Data::Stderr(text)) => return decode(text).map(Event::Stderr),
                Some(Data::Pty(text)) => return decode(text).map(Event::Pty),
                None => {}
            }
        }
    }

    /// Collects the rest of its output in memory.
    pub async fn wait(mut self) -> Result<Output> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            match self.next().await? {
                Event::Stdout(bytes) | Event::Pty(bytes) => stdout.extend(bytes),
                Event::Stderr(bytes) => stderr.extend(bytes),
                Event::End(End { code, error, .. }) => {
                    return Ok(Output { code, stdout, stderr, error });
                }
            }
        }
    }

    /// Acts on the command while something else waits in [`Self::next`].
    pub fn handle(&self) -> ProcessHandle {
        self.handle.clone()
    }
}

impl std::ops::Deref for Process {
    type Target = ProcessHandle;

    fn deref(&self) -> &ProcessHandle {
        &self.handle
    }
}

/// Sends a command its input and its signals.
#[derive(Clone, Debug)]
pub struct ProcessHandle {
    sandbox: Sandbox,
    pid: u32,
}

impl ProcessHandle {
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Writes to its stdin, and waits until the pipe has taken all of it.
    pub async fn input(&self, bytes: &[u8]) -> Result<()> {
        self.call("SendInput", json!({"input": {"stdin": BASE64_STANDARD.encode(bytes)}})).await
    }

    /// Types on its terminal.
    pub async fn pty_input(&self, bytes: &[u8]) -> Result<()> {
        self.call("SendInput", json!({"input": {"pty": BASE64_STANDARD.encode(bytes)}})).await
    }

    pub async fn close_stdin(&self) -> Result<()> {
        self.call("CloseStdin", json!({})).await
    }

    /// Reaches this process, and not its children.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.call("SendSignal", json!({"signal": signal})).await
    }

    pub async fn resize(&self, size: Size) -> Result<()> {
        self.call("Update", json!({"pty": {"size": size}})).await
    }

    async fn call(&self, method: &str, mut message: Value) -> Result<()> {
        message["process"] = json!({"pid": self.pid});
        let path = format!("/process.Process/{method}");
        self.sandbox.call::<Value>(&path, None, &message).await.map(drop)
    }
}
