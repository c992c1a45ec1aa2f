//! The `process.Process` service, and the commands and sessions that are built on its processes.

mod container;
mod jobs;
mod launch;
mod messages;
mod oom;
mod output;
mod running;
mod script;
mod spawn;
mod stdio;
mod table;

use std::rc::Rc;

use aenv_types::connect::Reading;
use rustix::process::Signal;

pub use self::jobs::Jobs;
pub use self::launch::PROFILE_SNIPPET;
use self::messages::{InputEvent, Listing, Selected, Start};
use self::running::Process;
pub use self::table::Table;
use crate::context::Context;
use crate::wire::connect::{self, Call, Empty, Frames, Pace};
use crate::wire::{Body, Fault, Request, Response, Result};

pub const SERVICE: &str = "/process.Process/";

pub async fn call(table: &Rc<Table>, context: &Context, request: Request) -> Response {
    if &request.uri().path()[SERVICE.len()..] == "Start" {
        return connect::streaming(request, async |call| start(table, context, call).await).await;
    }
    // Boxed, so that starting a command does not pay for the size of the other methods.
    Box::pin(call_other(table, request)).await
}

async fn call_other(table: &Table, request: Request) -> Response {
    let method = request.uri().path()[SERVICE.len()..].to_owned();
    match &*method {
        "Connect" => connect::streaming(request, async |call| attach(table, call).await).await,
        "StreamInput" => connect::streaming(request, async |call| feed(table, call).await).await,
        "List" => connect::unary(request, async |call| list(table, call).await).await,
        "SendInput" | "CloseStdin" | "Update" | "SendSignal" => {
            connect::unary(request, async |call| act(table, &method, call).await).await
        }
        _ => connect::unknown_method(&request),
    }
}

async fn start(table: &Rc<Table>, context: &Context, mut call: Call) -> Result<Body> {
    let request: Start = call.only_message().await?;
    let caller = context.caller(call.user.as_deref())?;
    let is_numbered = request.container.is_some();
    let process = Process::start(table, &caller, request, call.pace.deadline)?;
    Ok(events(&process, is_numbered.then(|| Reading::From(process.output.count())), call.pace))
}

async fn attach(table: &Table, mut call: Call) -> Result<Body> {
    let request: Selected = call.only_message().await?;
    Ok(events(&*table.running_or_ended(&request.process)?, request.reading, call.pace))
}

fn events(process: &Process, reading: Option<Reading>, pace: Pace) -> Body {
    let (mut first, reader) = (Frames::default(), process.output.reader_of(reading));
    let (pid, closing) =
        (process.pid.to_string(), reader.closing(process.output.count(), aenv_types::now()));
    first.push(&[br#"{"event":{"start":{"pid":"#, pid.as_bytes(), b"}", &closing]);
    connect::stream(first, reader, pace)
}

async fn list(table: &Table, mut call: Call) -> Result<Listing> {
    call.message::<serde::de::IgnoredAny>().await?;
    Ok(Listing { processes: table.list() })
}

async fn act(table: &Table, method: &str, mut call: Call) -> Result<Empty> {
    let request: Selected = call.message().await?;
    let process = table.running(&request.process)?;
    match method {
        "SendInput" => process.input.write(request.input).await?,
        "CloseStdin" => process.input.close().await?,
        "Update" => {
            request.pty.map_or(Ok(()), |pty| process.input.resize(pty.size))?;
            crate::gvisor::announce_resize(process.pid);
        }
        _ => process.signal(signal(&request.signal)?).await?,
    }
    Ok(Empty {})
}

/// envd's protocol has two signals. Any other of Linux's goes by its number.
fn signal(value: &serde_json::Value) -> Result<Signal> {
    let numbered = || Signal::from_named_raw(value.as_i64()?.try_into().ok()?);
    match value.as_str() {
        Some("SIGNAL_SIGKILL") => Ok(Signal::KILL),
        Some("SIGNAL_SIGTERM") => Ok(Signal::TERM),
        _ => numbered().ok_or_else(|| {
            Fault::invalid(format!(
                "{value} is not SIGNAL_SIGKILL, SIGNAL_SIGTERM or a signal's number"
            ))
        }),
    }
}

async fn feed(table: &Table, mut call: Call) -> Result<Body> {
    connect::within(call.pace.deadline, async {
        let mut process = None;
        while let Some(InputEvent { start, data }) = call.next_message().await? {
            if let Some(start) = start {
                process = Some(table.running(&start.process)?);
            }
            if let Some(data) = data {
                let unnamed = || Fault::invalid("input came before `start` named a process");
                process.as_ref().ok_or_else(unnamed)?.input.write(data.input).await?;
            }
        }
        let mut frames = Frames::default();
        frames.push(&[b"{}"]);
        frames.end(None);
        Ok(frames.into_body())
    })
    .await
}
