//! Reads that leave nothing in the host's page cache, where the mode asks for that.
//!
//! Dropping pages starts the writeback of any that are dirty, so a thread of its own does it.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};

use crate::mode;

const ROUND: Duration = Duration::from_secs(1);
/// Reads past this many in a round leave their pages to the kernel's own reclaim.
const MAX_QUEUED: usize = 1 << 15;

type Read = (Weak<File>, Range<u64>);

#[derive(Debug, Default)]
pub(crate) struct PageCache(OnceLock<SyncSender<Read>>);

impl PageCache {
    pub(crate) fn read(&self, file: &Arc<File>, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(buffer, offset)?;
        self.note_read(file, offset, buffer.len());
        Ok(())
    }

    pub(crate) fn note_read(&self, file: &Arc<File>, offset: u64, length: usize) {
        if !mode::current().keep_cached {
            let read = (Arc::downgrade(file), offset..offset + length as u64);
            let _ = self.0.get_or_init(start).try_send(read);
        }
    }
}

/// Spares each read an update of the file's access time, where this user may ask for that.
pub(crate) fn skip_access_times(file: &File) {
    let _ = fcntl_setfl(file, OFlags::NOATIME);
}

fn start() -> SyncSender<Read> {
    let (reads, queue) = mpsc::sync_channel(MAX_QUEUED);
    let thread = thread::Builder::new().name("store-pages".into());
    if let Err(error) = thread.spawn(move || drop_pages(&queue)) {
        tracing::warn!("memory layers will stay in the page cache: {error}");
    }
    reads
}

fn drop_pages(queue: &Receiver<Read>) {
    let mut earlier = Vec::new();
    loop {
        let limit = if earlier.is_empty() { Duration::MAX } else { ROUND };
        let first = match queue.recv_timeout(limit) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        thread::sleep(ROUND);
        let reads = joined(first.into_iter().chain(queue.try_iter().take(MAX_QUEUED)).collect());
        // Twice, as a page that is dirty the first time is only written.
        for (file, range) in earlier.iter().chain(&reads) {
            let length = NonZeroU64::new(range.end - range.start);
            if let (Some(file), Some(_)) = (file.upgrade(), length) {
                let _ = fadvise(&file, range.start, length, Advice::DontNeed);
            }
        }
        earlier = reads;
    }
}

/// The kernel drops a large folio only if one range covers it.
fn joined(mut reads: Vec<Read>) -> Vec<Read> {
    reads.sort_unstable_by_key(|(file, range)| (file.as_ptr(), range.start));
    reads.dedup_by(|(file, next), (last_file, last)| {
        let touches = file.ptr_eq(last_file) && next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    reads
}
