//! A process's output on its way to any number of readers, in bounded memory.
//!
//! While someone reads, a full log stops the process. While nobody does, it drops its oldest
//! chunks instead, and the next reader gets the rest. A container's process also keeps some of what
//! has been read, so that a reader can come back for what a broken connection lost.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use aenv_types::connect::{Position, Reading};
use aenv_types::{Time, now};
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
/// The cursor of a reader that wants only the end.
const NEVER: usize = usize::MAX;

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
    chunks: VecDeque<Chunk>,
    /// How much is kept although it has been read.
    keep: usize,
    first: usize,
    cost: usize,
    /// The first chunk that no reader has had.
    fresh: usize,
    /// The next chunk of each reader, with gaps where one has left.
    cursors: Vec<Option<usize>>,
    end: Option<(End, Time)>,
}

#[derive(Clone)]
struct Chunk {
    stream: Stream,
    bytes: Vec<u8>,
    time: Time,
}

impl Log {
    fn count(&self) -> usize {
        self.first + self.chunks.len()
    }

    fn slowest(&self) -> Option<usize> {
        self.cursors.iter().flatten().copied().filter(|next| *next != NEVER).min()
    }

    fn drop_first(&mut self) {
        self.cost -= self.chunks.pop_front().map_or(0, |chunk| chunk.bytes.len() + OVERHEAD);
        self.first += 1;
        self.fresh = self.fresh.max(self.first);
    }

    fn trim(&mut self) {
        let slowest = self.slowest();
        while (self.first < slowest.unwrap_or(self.fresh) && self.cost > self.keep)
            || (slowest.is_none() && self.cost > self.keep + CAPACITY)
        {
            self.drop_first();
        }
    }
}

impl Output {
    /// An output that keeps `keep` bytes after they have been read, and begins with what `earlier` has.
    pub fn keeping(keep: usize, earlier: Option<&Self>) -> Self {
        let mut log = Log { keep, ..Log::default() };
        if let Some(earlier) = earlier.map(|earlier| earlier.log.borrow()) {
            (log.first, log.fresh) = (earlier.first, earlier.count());
            (log.chunks, log.cost) = (earlier.chunks.clone(), earlier.cost);
        }
        Self { log: log.into(), changed: Notify::new() }
    }

    /// The number that the next chunk will have.
    pub fn count(&self) -> usize {
        self.log.borrow().count()
    }

    pub fn push(&self, stream: Stream, bytes: Vec<u8>) {
        let log = &mut *self.log.borrow_mut();
        let may_join = log.fresh < log.count() && log.keep == 0;
        log.cost += bytes.len();
        match log.chunks.back_mut() {
            Some(last)
                if may_join && last.stream == stream && last.bytes.len() + bytes.len() <= CHUNK =>
            {
                last.bytes.extend(bytes);
            }
            _ => {
                log.cost += OVERHEAD;
                log.chunks.push_back(Chunk { stream, bytes, time: now() });
            }
        }
        log.trim();
        self.changed.notify_waiters();
    }

    pub fn finish(&self, end: End) {
        self.log.borrow_mut().end = Some((end, now()));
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
        self.until(|log| log.cost <= log.keep + CAPACITY).await;
    }

    async fn until(&self, holds: impl Fn(&Log) -> bool) {
        // Nothing runs between the check and the wait: there is one thread.
        while !holds(&self.log.borrow()) {
            self.changed.notified().await;
        }
    }

    /// A reader of what nobody has read yet.
    pub fn reader(self: &Rc<Self>) -> Reader {
        self.reader_of(None)
    }

    pub fn reader_of(self: &Rc<Self>, reading: Option<Reading>) -> Reader {
        let log = &mut *self.log.borrow_mut();
        let slot = log.cursors.iter().position(Option::is_none).unwrap_or_else(|| {
            log.cursors.push(None);
            log.cursors.len() - 1
        });
        let next = match reading {
            None => log.fresh,
            Some(Reading::From(chunk)) => chunk.clamp(log.first, log.count()),
            Some(Reading::EndOnly) => NEVER,
        };
        log.cursors[slot] = Some(next);
        Reader { output: self.clone(), slot, next, is_numbered: reading.is_some() }
    }
}

pub struct Reader {
    output: Rc<Output>,
    slot: usize,
    next: usize,
    is_numbered: bool,
}

impl Reader {
    /// What follows the first field of an event, to the end of its message.
    pub fn closing(&self, chunk: usize, time: Time) -> Vec<u8> {
        match self.is_numbered {
            true => [br#","at":"#, &*to_json(&Position { chunk, time }), b"}}"].concat(),
            false => b"}}".to_vec(),
        }
    }

    /// Waits for the next chunk and gives it to `take`, or gives the end once there is no other.
    /// Dropping the future loses nothing.
    pub async fn read(&mut self, take: impl FnOnce(Stream, &[u8])) -> Option<End> {
        let taken = self.advance(|_, chunk| take(chunk.stream, &chunk.bytes));
        taken.await.map(|(end, _)| end)
    }

    async fn advance(&mut self, take: impl FnOnce(&Self, &Chunk)) -> Option<(End, Time)> {
        self.output.until(|log| self.next < log.count() || log.end.is_some()).await;
        let log = &mut *self.output.log.borrow_mut();
        let Some(chunk) = log.chunks.get(self.next - log.first) else {
            return log.end.clone();
        };
        take(self, chunk);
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
        let end = self.advance(|reader, Chunk { stream, bytes, time }| {
            let opening: &[u8] = match stream {
                Stream::Stdout => br#"{"event":{"data":{"stdout":""#,
                Stream::Stderr => br#"{"event":{"data":{"stderr":""#,
                Stream::Pty => br#"{"event":{"data":{"pty":""#,
            };
            let closing = reader.closing(reader.next, *time);
            frames.push(&[opening, STANDARD.encode(bytes).as_bytes(), br#""}"#, &closing]);
        });
        if let Some((end, time)) = end.await {
            let closing = self.closing(self.output.count(), time);
            frames.push(&[br#"{"event":{"end":"#, &to_json(&end), &closing]);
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
