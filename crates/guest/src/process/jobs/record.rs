//! One command's output and end, for any number of readers at any time.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use aenv_types::commands::{Exit, Outcome, Piece, Progress};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::sync::Notify;

use super::kept::Kept;
use crate::process::messages::End;
use crate::process::output::Stream;

/// The most bytes of each stream that one reply carries.
const MOST_READ: usize = 256 << 10;

pub struct Record {
    /// The hash of the request that started the command.
    pub digest: u64,
    pub time_limit: Option<Duration>,
    streams: RefCell<[Kept; 2]>,
    end: RefCell<Option<Exit>>,
    must_stop: Cell<bool>,
    changed: Notify,
}

pub fn exit_of(end: &End) -> Exit {
    let is_oom = end.error.as_deref().is_some_and(|error| error.starts_with("out of memory"));
    Exit {
        exit_code: end.signal.map_or(end.exit_code, |signal| 128 + signal),
        outcome: if is_oom { Outcome::OutOfMemory } else { Outcome::Exited },
    }
}

impl Record {
    pub fn new(digest: u64, output_limit: usize, time_limit: Option<Duration>) -> Self {
        let streams = [Kept::new(output_limit), Kept::new(output_limit)].into();
        let (end, must_stop, changed) = Default::default();
        Self { digest, time_limit, streams, end, must_stop, changed }
    }

    pub fn push(&self, stream: Stream, bytes: &[u8]) {
        self.streams.borrow_mut()[usize::from(stream == Stream::Stderr)].push(bytes);
        self.changed.notify_waiters();
    }

    pub fn finish(&self, exit: Exit) {
        self.end.replace(Some(exit));
        self.changed.notify_waiters();
    }

    pub fn stop(&self) {
        self.must_stop.set(true);
        self.changed.notify_waiters();
    }

    /// Resolves when the command has to be ended, with the reason.
    pub async fn interruption(&self, time_limit: Option<Duration>) -> Outcome {
        let stopped = self.until(|| self.must_stop.get());
        let Some(limit) = time_limit else {
            stopped.await;
            return Outcome::Stopped;
        };
        tokio::time::timeout(limit, stopped).await.map_or(Outcome::TimeLimit, |()| Outcome::Stopped)
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        // Nothing runs between the check and the wait: there is one thread.
        while !holds() {
            self.changed.notified().await;
        }
    }

    pub async fn ended(&self) {
        self.until(|| self.end.borrow().is_some()).await;
    }

    /// Resolves when there is something to read at these offsets.
    pub async fn news(&self, offsets: [usize; 2]) {
        let has_bytes = |(kept, offset): (&Kept, usize)| !kept.read(offset, 1, false).1.is_empty();
        let has_output = || self.streams.borrow().iter().zip(offsets).any(has_bytes);
        self.until(|| self.end.borrow().is_some() || has_output()).await;
    }

    pub fn read(&self, offsets: [usize; 2]) -> Progress {
        let (streams, mut end) = (self.streams.borrow(), self.end.borrow().clone());
        let ended = end.is_some();
        let [stdout, stderr] = [0, 1].map(|n| {
            let (offset, bytes) = streams[n].read(offsets[n], MOST_READ, ended);
            end.take_if(|_| offset + bytes.len() < streams[n].written);
            Piece { offset, data: STANDARD.encode(bytes) }
        });
        Progress { stdout, stderr, end }
    }

    pub fn size(&self) -> usize {
        self.streams.borrow().iter().map(Kept::size).sum()
    }

    pub fn forget_output(&self) {
        self.streams.borrow_mut().iter_mut().for_each(Kept::forget);
    }
}
