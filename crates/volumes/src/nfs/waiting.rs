//! A guest whose writes to its volumes wait for room on the host's disk.
//!
//! A program often does not notice a failed write to NFS, so the guest is told to try again later.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use aenv_store::Writer;
use tokio_util::sync::CancellationToken;

use super::Result;
use crate::Volume;

/// Longer than a guest's own disk waits, because ending a guest that fills its disk makes room.
const PATIENCE: Duration = Duration::from_secs(30);
/// Linux tries again every 5 s, so a guest that is silent for longer has stopped trying.
const GAVE_UP_AFTER: Duration = Duration::from_secs(12);

#[derive(Debug, Default)]
pub struct Waiting {
    /// The bytes that the guest has added to its volumes in this run.
    taken: AtomicU64,
    /// The first and the latest of the refusals since it last added anything.
    refusals: Mutex<Option<(Instant, Instant)>>,
    /// Is cancelled once it has waited for too long.
    pub starved: CancellationToken,
}

impl Waiting {
    pub fn check_room(&self, volume: &Volume) -> Result<()> {
        volume.check_room(Writer::Guest { taken: self.taken.load(Ordering::Relaxed) })
    }

    pub fn added(&self, volume: &Volume, bytes: u64) {
        volume.allowance.take(bytes);
        self.taken.fetch_add(bytes, Ordering::Relaxed);
        *self.refusals.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    pub fn refused(&self) {
        let mut refusals = self.refusals.lock().unwrap_or_else(PoisonError::into_inner);
        let spell = refusals.filter(|(_, latest)| latest.elapsed() < GAVE_UP_AFTER);
        let first = spell.map_or_else(Instant::now, |(first, _)| first);
        *refusals = Some((first, Instant::now()));
        if first.elapsed() >= PATIENCE {
            self.starved.cancel();
        }
    }
}
