//! The output of a container's main process: `docker logs` and `docker attach`.

use std::collections::VecDeque;
use std::sync::Arc;

use aenv_client::Event;
use aenv_types::Time;
use aenv_types::connect::Reading;
use axum::http::request::Parts;
use axum::response::Response;
use chrono::SecondsFormat;
use futures_util::FutureExt;
use tokio::sync::OwnedRwLockReadGuard;

use super::Named;
use crate::container::{Container, Phase};
use crate::detach::DetachKeys;
use crate::error::{Error, Result};
use crate::follow::{Break, Follower};
use crate::hijack::{self, Channel, Input, Outgoing, Output};
use crate::options::Query;

/// Which part of the output to give, and how.
#[derive(Default)]
struct View {
    follows: bool,
    /// How many lines of what has been written so far.
    tail: Option<usize>,
    since: Option<Time>,
    until: Option<Time>,
    has_times: bool,
    /// Clients take each frame of a log for one line.
    by_line: bool,
}

fn channels(container: &Container, query: &mut Query) -> (Output, Outgoing) {
    Output::new(container.spec.config.tty, [query.flag("stdout"), query.flag("stderr")])
}

fn time(query: &mut Query, name: &str) -> Result<Option<Time>> {
    let seconds = query.number::<f64>(name)?.filter(|it| *it > 0.0);
    Ok(seconds
        .and_then(|it| std::time::Duration::try_from_secs_f64(it).ok())
        .and_then(|it| Time::from_timestamp(it.as_secs().try_into().ok()?, it.subsec_nanos())))
}

pub async fn logs(Named(container): Named, mut query: Query) -> Result<Response> {
    let (output, outgoing) = channels(&container, &mut query);
    let view = View {
        follows: query.flag("follow"),
        tail: query.text("tail").and_then(|count| count.parse().ok()),
        since: time(&mut query, "since")?,
        until: time(&mut query, "until")?,
        has_times: query.flag("timestamps"),
        by_line: true,
    };
    query.refuse_rest(&["details"])?;
    container.check_unpaused()?;
    let (reading, pid) = (Arc::clone(&container.readers).read_owned().await, container.state().pid);
    if pid != 0 {
        let follower = Follower::of_log(&container.sandbox, pid).await?;
        tokio::spawn(relay(async { Ok(follower) }, view, output, reading));
    }
    Ok(outgoing.into_body())
}

pub async fn attach(
    Named(container): Named,
    mut query: Query,
    mut head: Parts,
) -> Result<Response> {
    let (output, outgoing) = channels(&container, &mut query);
    let (with_log, follows, config) =
        (query.flag("logs"), query.flag("stream"), &container.spec.config);
    let has_input = query.flag("stdin") && config.open_stdin && follows;
    let detach_keys = DetachKeys::parse(query.text("detachKeys").as_deref())?;
    query.refuse_rest(&[])?;
    container.check_unpaused()?;
    let (reading, before) = (Arc::clone(&container.readers).read_owned().await, container.state());
    // `docker run` and `docker start` attach first, so that they miss nothing.
    let waits = follows && before.phase != Phase::Running && !(with_log && before.pid != 0);
    let own = Arc::clone(&container);
    let state =
        async move { own.until(|it| !waits || it.started_at != before.started_at).await }.shared();
    let (sandbox, started) = (container.sandbox.clone(), state.clone());
    let follower = async move {
        match started.await {
            state if state.pid == 0 => Err(Break::Forgotten),
            state if with_log => Follower::of_log(&sandbox, state.pid).await,
            state => {
                let from = if waits { state.first_chunk } else { usize::MAX };
                Follower::open(&sandbox, state.pid, Reading::From(from)).await
            }
        }
    };
    let view = View { follows, ..View::default() };
    if waits {
        tokio::spawn(relay(follower, view, output, reading));
    } else {
        // What the client does after this reply must not come before the place that it reads from.
        tokio::spawn(relay(std::future::ready(follower.await), view, output, reading));
    }
    let sandbox = container.sandbox.clone();
    let input = has_input.then(|| Input {
        container: Arc::clone(&container),
        process: state.map(move |state| sandbox.process(state.pid)).boxed(),
        detach_keys: config.tty.then_some(detach_keys),
        closes: config.stdin_once,
    });
    match (hijack::upgrade(&mut head), input) {
        (Some(upgrade), input) => Ok(outgoing.hijack(upgrade, input)),
        (None, None) => Ok(outgoing.into_body()),
        (None, Some(_)) => Err(Error::unsupported("input without the header `Upgrade: tcp`")),
    }
}

async fn relay(
    follower: impl Future<Output = Result<Follower, Break>>,
    view: View,
    output: Output,
    _reading: OwnedRwLockReadGuard<()>,
) {
    let copied = tokio::select! {
        copied = async { view.copy(follower.await?, &output).await } => copied,
        () = output.sender.closed() => return,
    };
    match copied {
        Err(Break::Gone(error) | Break::Failed(error)) if error.is_fault() => {
            output.fail(&error).await
        }
        _ => {}
    }
}

impl View {
    async fn copy(&self, mut follower: Follower, output: &Output) -> Result<(), Break> {
        // The last lines so far, and for each channel whether it is in the middle of one.
        let (mut held, mut is_within) = (VecDeque::<(Channel, Vec<u8>)>::new(), [false; 2]);
        loop {
            let is_live = follower.has_caught_up();
            if is_live || self.tail.is_none() {
                for (channel, line) in held.drain(..) {
                    output.send(channel, &line).await;
                }
            }
            if is_live
                && (!self.follows || self.until.is_some_and(|until| until < aenv_types::now()))
            {
                return Ok(());
            }
            let (channel, bytes) = match follower.next().await? {
                Event::Stdout(bytes) | Event::Pty(bytes) => (Channel::Stdout, bytes),
                Event::Stderr(bytes) => (Channel::Stderr, bytes),
                Event::End(_) => return Ok(()),
            };
            let time = follower.time();
            if self.since > Some(time)
                || self.until.is_some_and(|until| until < time)
                || !output.wants(channel)
            {
                continue;
            }
            if !self.by_line {
                held.push_back((channel, bytes));
                continue;
            }
            let stamp = format!("{} ", time.to_rfc3339_opts(SecondsFormat::Nanos, true));
            for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
                let goes_on = std::mem::replace(
                    &mut is_within[channel as usize - 1],
                    !piece.ends_with(b"\n"),
                );
                match held.iter_mut().rfind(|(other, _)| goes_on && *other == channel) {
                    Some((_, line)) => line.extend(piece),
                    None if self.has_times && !goes_on => {
                        held.push_back((channel, [stamp.as_bytes(), piece].concat()))
                    }
                    None => held.push_back((channel, piece.to_vec())),
                }
                if !is_live && self.tail.is_some_and(|tail| held.len() > tail) {
                    held.pop_front();
                }
            }
        }
    }
}
