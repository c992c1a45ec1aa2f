//! Waiting out a disk that is full for a moment.
//!
//! One failed write makes a guest give up its filesystem's journal for good, and a slow one does no harm.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const TRY_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Room {
    patience: Duration,
    /// When the latest spell of failures began, and its last. All writes share one wait.
    full: Mutex<Option<(Instant, Instant)>>,
}

impl Room {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, full: Mutex::default() }
    }

    pub(super) fn is_worth_waiting(&self, error: &io::Error) -> bool {
        if !matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            return false;
        }
        let (mut full, now) = (self.full.lock(), Instant::now());
        let spell = full.filter(|(_, last)| now - *last < self.patience / 4);
        let since = spell.map_or(now, |(since, _)| since);
        *full = Some((since, now));
        now - since < self.patience
    }

    pub(super) fn wait_for(&self, write: impl Fn() -> io::Result<()>) -> io::Result<()> {
        loop {
            match write() {
                Err(error) if self.is_worth_waiting(&error) => std::thread::sleep(TRY_EVERY),
                written => return written,
            }
        }
    }
}
