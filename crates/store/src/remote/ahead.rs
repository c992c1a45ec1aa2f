//! Noticing sequential readers of a blob, and how far to read ahead of each.
//!
//! The distance is at most half of what a reader has already read in order, so one that stops
//! wastes about a third of what was fetched for it.

use std::collections::VecDeque;
use std::ops::Range;

const MAX_STREAMS: usize = 16;
/// Reading ahead starts after this many chunks in order. All lengths here are in chunks.
const LEAST_STREAK: u64 = 4;
const MAX_WINDOW: u64 = 256;
/// Chunks that are fetched ahead must fit in the cache's small queue, for several streams.
const CACHE_SHARE: u64 = 32;

#[derive(Debug)]
struct Stream {
    next: u64,
    /// How much it has read in order, not counting its first read.
    streak: u64,
    /// The end of what has been fetched for it.
    fetched: u64,
}

/// A blob's sequential readers, the most recent first.
#[derive(Debug, Default)]
pub(super) struct Streams(VecDeque<Stream>);

impl Streams {
    /// Takes note of a read that starts these chunks, and returns those to fetch now.
    pub(super) fn read(&mut self, started: Range<u64>, cache_room: usize) -> Range<u64> {
        // Once a stream is known, its reads may arrive a little out of order.
        let near =
            |stream: &Stream| stream.next.abs_diff(started.start) <= (stream.streak / 2).min(64);
        let Some(mut stream) = self.0.iter().position(near).and_then(|at| self.0.remove(at)) else {
            self.0.truncate(MAX_STREAMS - 1);
            self.0.push_front(Stream { next: started.end, streak: 0, fetched: 0 });
            return 0..0;
        };
        // What is skipped counts against it, so that scattered reads cannot keep it going.
        let skipped = started.start.saturating_sub(stream.next);
        stream.streak = stream.streak - skipped + (started.end - started.start);
        stream.next = stream.next.max(started.end);
        let window = (stream.streak / 2).min(MAX_WINDOW).min(cache_room as u64 / CACHE_SHARE);
        let wanted = stream.fetched.max(stream.next)..stream.next + window;
        // Half a window at a time, so that requests are few.
        let due = stream.streak >= LEAST_STREAK && wanted.start - stream.next <= window / 2;
        if due {
            stream.fetched = stream.fetched.max(wanted.end);
        }
        self.0.push_front(stream);
        if due { wanted } else { 0..0 }
    }
}
