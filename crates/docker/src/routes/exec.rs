//! `docker exec`.

use std::sync::Arc;

use aenv_client::{Command, Event, ProcessHandle};
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::FutureExt;
use hashlink::LruCache;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Shared;
use super::containers::resize_process;
use crate::Engine;
use crate::container::{Container, cannot_run};
use crate::detach::DetachKeys;
use crate::error::{Error, Result, patiently};
use crate::follow::{Break, Follower, KILLED, check_undisturbed};
use crate::hijack::{self, Channel, Input, Output};
use crate::options::{Query, read_json, refuse_fields};
use crate::spec;

const MOST_REMEMBERED: usize = 100_000;

/// The latest execs, by their ids.
#[derive(Debug)]
pub struct Execs(Mutex<LruCache<String, Exec>>);

#[derive(Clone, Debug)]
struct Exec {
    container: String,
    /// 0 until it has started.
    pid: u32,
    stage: Stage,
}

#[derive(Clone, Debug)]
enum Stage {
    /// With whether the client wants standard output, and standard error.
    Created(Arc<(Arc<Container>, Command, [bool; 2], DetachKeys)>),
    Starting,
    Running(Arc<ProcessHandle>),
    Ended(Result<i32>),
}

impl Default for Execs {
    fn default() -> Self {
        Self(LruCache::new(MOST_REMEMBERED).into())
    }
}

impl Execs {
    /// Calls `act` with the exec, which nothing else changes meanwhile.
    fn with<T>(&self, id: &str, act: impl FnOnce(&mut Exec) -> T) -> Result<T> {
        self.0
            .lock()
            .get_mut(id)
            .map(act)
            .ok_or_else(|| Error::missing(format!("No such exec instance: {id}")))
    }

    fn set(&self, id: &str, container: &Container, pid: u32, stage: Stage) {
        self.0
            .lock()
            .insert(id.to_owned(), Exec { container: container.id().to_owned(), pid, stage });
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Request {
    #[serde(deserialize_with = "spec::words")]
    cmd: Option<Vec<String>>,
    env: Vec<String>,
    user: String,
    working_dir: String,
    tty: bool,
    detach: bool,
    attach_stdin: bool,
    attach_stdout: bool,
    attach_stderr: bool,
    console_size: [u16; 2],
    #[serde(alias = "detachKeys")]
    detach_keys: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

fn read(body: &[u8]) -> Result<Request> {
    let request: Request = read_json(body)?;
    // Root has every capability anyway.
    refuse_fields(&request.others, |name, _| ["Container", "Privileged"].contains(&name))?;
    Ok(request)
}

pub async fn create(
    State(engine): Shared,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<(StatusCode, Json<Value>)> {
    let (container, request) = (engine.containers.find_running(&name).await?, read(&body)?);
    container.check_running()?;
    let words = request
        .cmd
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Error::invalid("No exec command specified"))?;
    let (usual, given) = (container.spec.command(&words, false), |text: String| {
        Some(text).filter(|it| !it.is_empty())
    });
    let command = Command {
        env: spec::variables(&request.env, &container.spec.defaults.env)?,
        user: given(request.user).or(usual.user),
        cwd: given(request.working_dir).or(usual.cwd),
        pty: request.tty.then(|| spec::terminal(request.console_size)),
        stdin: request.attach_stdin,
        ..usual
    };
    let keys = DetachKeys::parse(request.detach_keys.as_deref())?;
    let (id, wanted) =
        (aenv_types::random_hex::<32>(), [request.attach_stdout, request.attach_stderr]);
    engine.execs.set(
        &id,
        &container,
        0,
        Stage::Created(Arc::new((Arc::clone(&container), command, wanted, keys))),
    );
    Ok((StatusCode::CREATED, Json(json!({"Id": id}))))
}

pub async fn start(
    State(engine): Shared,
    Path(id): Path<String>,
    mut head: Parts,
    body: Bytes,
) -> Result<Response> {
    let request = read(&body)?;
    let taken = engine.execs.with(&id, |exec| match exec.stage.clone() {
        Stage::Created(created) => {
            exec.stage = Stage::Starting;
            Some(created)
        }
        _ => None,
    });
    let created =
        taken?.ok_or_else(|| Error::conflict(format!("exec {id} has been started already")))?;
    let (container, mut command, wanted, keys) = Arc::unwrap_or_clone(created);
    let upgrade = hijack::upgrade(&mut head).filter(|_| !request.detach);
    command.stdin &= upgrade.is_some();
    if request.console_size != [0, 0] {
        command.pty = command.pty.and(Some(spec::terminal(request.console_size)));
    }
    let (output, outgoing) = Output::new(request.tty, wanted);
    let mut input = None;
    match patiently(|| container.sandbox.start(&command)).await {
        Ok(process) => {
            let (pid, handle) = (process.pid(), process.handle());
            engine.execs.set(&id, &container, pid, Stage::Running(handle.clone().into()));
            input = command.stdin.then(|| Input {
                container: Arc::clone(&container),
                process: async { handle }.boxed(),
                detach_keys: command.pty.is_some().then_some(keys),
                closes: true,
            });
            let follower = Follower::of(&container.sandbox, process);
            tokio::spawn(finish(engine, id, container, pid, follower, output));
        }
        Err(error) => {
            if error.status() == Some(StatusCode::BAD_GATEWAY)
                && let Ok(current) = engine.containers.find(container.id()).await
                && let Err(paused) = current.check_unpaused()
            {
                engine.execs.set(&id, &container, 0, Stage::Ended(Err(paused.clone())));
                return Err(paused);
            }
            let outcome = cannot_run(&error).ok_or_else(|| match error.error_code() {
                Some("failed_precondition") => container.not_running(),
                _ => error.into(),
            });
            let code = outcome.clone().map(|(code, _)| code);
            engine.execs.set(&id, &container, 0, Stage::Ended(code));
            // As under Docker, this is the command's output and not an error of the request.
            let said = format!("exec failed: {}\r\n", outcome?.1);
            if request.detach {
                return Err(Error::invalid(said.trim_end()));
            }
            output.send(Channel::Stdout, said.as_bytes()).await;
        }
    }
    Ok(match upgrade {
        _ if request.detach => StatusCode::OK.into_response(),
        Some(upgrade) => outgoing.hijack(upgrade, input),
        None => outgoing.into_body(),
    })
}

/// Passes the output on, and records the end before the client sees the stream close.
async fn finish(
    engine: Arc<Engine>,
    id: String,
    container: Arc<Container>,
    pid: u32,
    mut follower: Follower,
    output: Output,
) {
    let (sandbox, began) = (&container.sandbox, follower.time());
    let lost = loop {
        match follower.next().await {
            Ok(Event::Stdout(bytes) | Event::Pty(bytes)) => {
                output.send(Channel::Stdout, &bytes).await
            }
            Ok(Event::Stderr(bytes)) => output.send(Channel::Stderr, &bytes).await,
            Ok(Event::End(end)) => {
                let code = end.shell_code().map_or(KILLED, i32::from);
                let judged =
                    if code == 0 { Ok(()) } else { check_undisturbed(sandbox, began, false).await };
                return engine.execs.set(&id, &container, pid, Stage::Ended(judged.map(|()| code)));
            }
            Err(Break::Forgotten) => break check_undisturbed(sandbox, began, true).await.err(),
            Err(Break::Gone(error) | Break::Failed(error)) => break Some(error),
        }
    };
    let fault = lost.filter(Error::is_fault);
    engine.execs.set(&id, &container, pid, Stage::Ended(fault.clone().map_or(Ok(KILLED), Err)));
    if let Some(fault) = fault {
        container.spoil(&fault).await;
        output.fail(&fault).await;
    }
}

pub async fn resize(State(engine): Shared, Path(id): Path<String>, query: Query) -> Result<()> {
    match engine.execs.with(&id, |exec| exec.stage.clone())? {
        Stage::Running(process) => resize_process(&process, query).await,
        Stage::Ended(_) => Ok(()),
        _ => Err(Error::conflict(format!("exec {id} is not running"))),
    }
}

pub async fn inspect(State(engine): Shared, Path(id): Path<String>) -> Result<Json<Value>> {
    let Exec { container, pid, stage } = engine.execs.with(&id, |exec| exec.clone())?;
    let is_running = matches!(stage, Stage::Starting | Stage::Running(_));
    let code = if let Stage::Ended(outcome) = stage { Some(outcome?) } else { None };
    Ok(Json(
        json!({"ID": id, "ContainerID": container, "Pid": pid, "Running": is_running, "ExitCode": code}),
    ))
}
