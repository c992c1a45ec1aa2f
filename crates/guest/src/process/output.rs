//! A process's output on its way to any number of readers, in bounded memory.
//!
//! While someone reads, a full log stops the process. While nobody does, it drops its oldest
//! chunks instead, and the next reader gets the rest.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::sync::Notify;

use super::messages::End;
use crate::wire::connect::{Frames, Source};
use crate::wire::to_json;

/// The most that one event carries.
pub const CHUNK: usize = 32 << 10;
const CAPACITY: usize = 256 << 10;
/// What a chunk costs beside its bytes, so that many small ones are bounded too.
const OVERHEAD: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
    Pty,
}

#[derive(Default)]
pub struct Output {
    log: RefCell<Log>,
    changed: Notify,
}

/// Chunks are numbered from the process's start.
#[derive(Default)]
struct Log {
    chunks: VecDeque<(Stream, Vec<u8>)>,
    first: usize,
    cost: usize,
    /// The first chunk that no reader has had.
    fresh: usize,
    /// The next chunk of each reader, with gaps where one has left.
    cursors: Vec<Option<usize>>,
    end: Option<End>,
}

impl Log {
    fn slowest(&self) -> Option<usize> {
        self.cursors.iter().flatten().copied().min()
    }

    fn drop_first(&mut self) {
        self.cost -= self.chunks.pop_front().map_or(0, |(_, bytes)| bytes.len() + OVERHEAD);
        self.first += 1;
        self.fresh = self.fresh.max(self.first);
    }

    fn trim(&mut self) {
        let slowest = self.slowest();
        while self.first < slowest.unwrap_or(self.fresh)
            || (slowest.is_none() && self.cost > CAPACITY)
        {
            self.drop_first();
        }
    }
}

impl Output {
    pub fn push(&self, stream: Stream, bytes: Vec<u8>) {
        let log = &mut *self.log.borrow_mut();
        let last_is_fresh = log.fresh < log.first + log.chunks.len();
        log.cost += bytes.len();
        match log.chunks.back_mut() {
            Some((kind, last))
                if last_is_fresh && *kind == stream && last.len() + bytes.len() <= CHUNK =>
            {
                last.extend(bytes);
            }
            _ => {
                log.cost += OVERHEAD;
                log.chunks.push_back((stream, bytes));
            }
        }
        log.trim();
        self.changed.notify_waiters();
    }

    pub fn finish(&self, end: End) {
        self.log.borrow_mut().end = Some(end);
        self.changed.notify_waiters();
    }

    /// Frees what nobody has asked for, unless somebody is reading.
    pub fn forget_backlog(&self) {
        let mut log = self.log.borrow_mut();
        while log.slowest().is_none() && !log.chunks.is_empty() {
            log.drop_first();
        }
    }

    /// Waits until no reader is too far behind.
    pub async fn room(&self) {
        self.until(|log| log.cost <= CAPACITY).await;
    }

    async fn until(&self, holds: impl Fn(&Log) -> bool) {
        // Nothing runs between the check and the wait: there is one thread.
        while !holds(&self.log.borrow()) {
            self.changed.notified().await;
        }
    }

    pub fn reader(self: &Rc<Self>) -> Reader {
        let log = &mut *self.log.borrow_mut();
        let slot = log.cursors.iter().position(Option::is_none).unwrap_or_else(|| {
            log.cursors.push(None);
            log.cursors.len() - 1
        });
        log.cursors[slot] = Some(log.fresh);
        Reader { output: self.clone(), slot, next: log.fresh }
    }
}

pub struct Reader {
    output: Rc<Output>,
    slot: usize,
    next: usize,
}

impl Reader {
    /// Waits for the next chunk and gives it to `take`, or gives the end once there is no other.
    /// Dropping the future loses nothing.
    pub async fn read(&mut self, take: impl FnOnce(Stream, &[u8])) -> Option<End> {
        let has_news = |log: &Log| self.next < log.first + log.chunks.len() || log.end.is_some();
        self.output.until(has_news).await;
        let log = &mut *self.output.log.borrow_mut();
        let Some((stream, bytes)) = log.chunks.get(self.next - log.first) else {
            return log.end.clone();
        };
        take(*stream, bytes);
        self.next += 1;
        log.cursors[self.slot] = Some(self.next);
        log.fresh = log.fresh.max(self.next);
        log.trim();
        self.output.changed.notify_waiters();
        None
    }
}

impl Source for Reader {
    const KEEPALIVE: &'static str = r#"{"event":{"keepalive":{}}}"#;

    async fn fill(&mut self, frames: &mut Frames) {
        let end = self.read(|stream, bytes| {
            let opening: &[u8] = match stream {
                Stream::Stdout => br#"{"event":{"data":{"stdout":""#,
                Stream::Stderr => br#"{"event":{"data":{"stderr":""#,
                Stream::Pty => br#"{"event":{"data":{"pty":""#,
            };
            frames.push(&[opening, STANDARD.encode(bytes).as_bytes(), br#""}}}"#]);
        });
        if let Some(end) = end.await {
            frames.push(&[br#"{"event":{"end":"#, &to_json(&end), b"}}"]);
            frames.end(None);
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let mut log = self.output.log.borrow_mut();
        log.cursors[self.slot] = None;
        log.trim();
        self.output.changed.notify_waiters();
    }
}
