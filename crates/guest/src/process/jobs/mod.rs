//! Commands that run once for a key and outlive their connections, and the sessions they may run in.
#![forbid(unsafe_code)]

mod kept;
mod record;
mod session;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use aenv_types::commands::{
    COMMANDS_PATH, Exit, Job, MOST_OUTPUT_LIMIT, SESSIONS_PATH, Shell, check_name,
};
use hyper::StatusCode;
use tokio::time::timeout;

use self::record::{Record, exit_of};
use self::session::Session;
use super::Table;
use super::launch::SDK_SHELL;
use super::messages::{Config, Start};
use super::output::Reader;
use super::running::Process;
use crate::accounts::User;
use crate::context::Context;
use crate::wire::{self, Fault, Request, Response, Result};

const USUAL_OUTPUT_LIMIT: usize = 4 << 20;
/// The most output that is kept of all ended commands together. The oldest lose theirs first.
const MOST_KEPT_BYTES: usize = 2 * MOST_OUTPUT_LIMIT;
const MOST_KEYS: usize = 10_000;
const MOST_WAIT_SECONDS: usize = 60;
/// A short command's output and end come in one reply.
const WAIT_FOR_END: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Jobs {
    /// All of the agent's processes, those of the `process.Process` service too.
    pub table: Rc<Table>,
    records: RefCell<BTreeMap<String, Rc<Record>>>,
    /// The keys of ended commands. This queue and `with_output` have the oldest first.
    ended: RefCell<VecDeque<String>>,
    with_output: RefCell<VecDeque<Rc<Record>>>,
    kept_bytes: Cell<usize>,
    sessions: RefCell<BTreeMap<String, Rc<Session>>>,
}

fn checked(name: &str) -> Result<String> {
    check_name(name).map(|()| name.to_owned()).map_err(Fault::invalid)
}

/// The offsets to read at, and how long to wait for news.
fn reading(request: &Request) -> Result<([usize; 2], Duration)> {
    let (mut offsets, mut wait) = ([0; 2], 0);
    let query = request.uri().query().unwrap_or_default();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let invalid = |problem| Fault::invalid(format!("`{name}` {problem}"));
        let place = match &*name {
            "stdout" => &mut offsets[0],
            "stderr" => &mut offsets[1],
            "wait" => &mut wait,
            _ => return Err(invalid("is none of stdout, stderr and wait")),
        };
        *place = value.parse().map_err(|_| invalid("is not a whole number"))?;
    }
    if wait > MOST_WAIT_SECONDS {
        return Err(Fault::invalid(format!("`wait` may be {MOST_WAIT_SECONDS} seconds at most")));
    }
    Ok((offsets, Duration::from_secs(wait as u64)))
}

/// Starts a shell. Unless `shell` says otherwise it is a login shell, as with E2B's SDKs.
fn start_shell(
    table: &Rc<Table>,
    context: &Context,
    shell: &Shell,
    arguments: &[&str],
    stdin: bool,
) -> Result<(Rc<Process>, User)> {
    let caller = context.caller(shell.user.as_deref())?;
    let login = (shell.login != Some(false)).then_some(&"-l");
    let args = login.into_iter().chain(arguments).map(|text| (*text).to_owned()).collect();
    let process =
        Config { cmd: SDK_SHELL.into(), args, envs: shell.env.clone(), cwd: shell.cwd.clone() };
    let start = Start { process, stdin: Some(stdin), ..Start::default() };
    Ok((Process::start(table, &caller, start, None)?, caller.user))
}

async fn follow(process: &Process, mut output: Reader, record: &Record) -> Exit {
    let mut interrupted = None;
    let interrupt = async {
        let outcome = record.interruption(record.time_limit).await;
        interrupted = process.is_alive().then_some(outcome);
        process.kill_group();
        std::future::pending().await
    };
    let pump = async {
        loop {
            if let Some(end) = output.read(|stream, bytes| record.push(stream, bytes)).await {
                return exit_of(&end);
            }
        }
    };
    let exit = tokio::select! {
        biased;
        never = interrupt => never,
        exit = pump => exit,
    };
    Exit { outcome: interrupted.unwrap_or(exit.outcome), ..exit }
}

impl Jobs {
    pub fn new(kernel_log: Option<File>) -> Self {
        Self { table: Rc::new(Table::new(kernel_log)), ..Self::default() }
    }

    pub async fn serve(self: &Rc<Self>, context: &Context, request: Request) -> Result<Response> {
        let (path, method) = (request.uri().path(), request.method().clone());
        let refused = || {
            let message = format!("this route does not take {method}");
            Ok(wire::failure(StatusCode::METHOD_NOT_ALLOWED, &message))
        };
        if let Some(name) = path.strip_prefix(SESSIONS_PATH) {
            let name = checked(name)?;
            match method.as_str() {
                "PUT" => self.open(context, name, wire::read_json(request).await?).await?,
                "DELETE" => {
                    let removed = self.sessions.borrow_mut().remove(&name);
                    removed.inspect(|session| session.shell.kill_group());
                }
                _ => return refused(),
            }
            return Ok(wire::empty(StatusCode::NO_CONTENT));
        }
        let (key, (offsets, wait)) = (checked(&path[COMMANDS_PATH.len()..])?, reading(&request)?);
        let record = match method.as_str() {
            "PUT" => self.start(context, key, wire::read_json(request).await?)?,
            "GET" => self.find(&key)?,
            "DELETE" => self.find(&key).inspect(|record| record.stop())?,
            _ => return refused(),
        };
        if !wait.is_zero() && timeout(wait, record.news(offsets)).await.is_ok() {
            let _ = timeout(WAIT_FOR_END, record.ended()).await;
        }
        Ok(wire::json(StatusCode::OK, &record.read(offsets)))
    }

    fn find(&self, key: &str) -> Result<Rc<Record>> {
        let unknown = || Fault::not_found(format!("no command has the key `{key}`"));
        self.records.borrow().get(key).cloned().ok_or_else(unknown)
    }

    fn session(&self, name: &str) -> Result<Rc<Session>> {
        let mut sessions = self.sessions.borrow_mut();
        sessions.retain(|_, session| session.shell.is_alive());
        let unknown =
            || Fault::not_found(format!("the session `{name:.128}` was not opened, or has ended"));
        sessions.get(name).cloned().ok_or_else(unknown)
    }

    async fn open(&self, context: &Context, name: String, asked: Shell) -> Result<()> {
        let session = match self.session(&name) {
            Ok(session) => session,
            Err(_) => {
                // If another request has opened it meanwhile, this shell ends as its input closes.
                let new = Rc::new(Session::start(&self.table, context, asked.clone()).await?);
                let kept =
                    self.sessions.borrow_mut().entry(name.clone()).or_insert(new.clone()).clone();
                if !Rc::ptr_eq(&kept, &new) {
                    new.shell.input.release();
                }
                kept
            }
        };
        let other = || {
            Fault::already_exists(format!("the session `{name}` was opened with other settings"))
        };
        (session.asked == asked).then_some(()).ok_or_else(other)
    }

    fn start(self: &Rc<Self>, context: &Context, key: String, job: Job) -> Result<Rc<Record>> {
        let mut hasher = DefaultHasher::new();
        job.hash(&mut hasher);
        if let Ok(known) = self.find(&key) {
            let other =
                || Fault::already_exists(format!("the key `{key}` belongs to another command"));
            return (known.digest == hasher.finish()).then_some(known).ok_or_else(other);
        }
        job.check().map_err(Fault::invalid)?;
        let Job { command, shell, session, time_limit_ms, output_limit } = job;
        let output_limit = output_limit.unwrap_or(USUAL_OUTPUT_LIMIT);
        if command.contains('\0') {
            return Err(Fault::invalid("the command contains a NUL"));
        }
        let time_limit = time_limit_ms.map(|ms| Duration::from_millis(ms.into()));
        let record = Rc::new(Record::new(hasher.finish(), output_limit, time_limit));
        let own = record.clone();
        let work: std::pin::Pin<Box<dyn Future<Output = Exit>>> = match (shell, session) {
            (_, Some(name)) => {
                let session = self.session(&name)?;
                Box::pin(async move { session.run(&own, &command).await })
            }
            (shell, None) => {
                let (shell, arguments) = (shell.unwrap_or_default(), ["-c", &command]);
                let (process, _) = start_shell(&self.table, context, &shell, &arguments, false)?;
                let output = process.output.reader();
                Box::pin(async move { follow(&process, output, &own).await })
            }
        };
        self.records.borrow_mut().insert(key.clone(), record.clone());
        let (jobs, own) = (self.clone(), record.clone());
        tokio::task::spawn_local(async move {
            own.finish(work.await);
            jobs.retire(key, own);
        });
        Ok(record)
    }

    fn retire(&self, key: String, record: Rc<Record>) {
        let (mut ended, mut with_output) = (self.ended.borrow_mut(), self.with_output.borrow_mut());
        self.kept_bytes.update(|bytes| bytes + record.size());
        ended.push_back(key);
        with_output.push_back(record);
        if ended.len() > MOST_KEYS {
            ended.pop_front().map(|oldest| self.records.borrow_mut().remove(&oldest));
        }
        while (self.kept_bytes.get() > MOST_KEPT_BYTES || with_output.len() > MOST_KEYS)
            && let Some(oldest) = with_output.pop_front()
        {
            self.kept_bytes.update(|bytes| bytes - oldest.size());
            oldest.forget_output();
        }
    }
}
