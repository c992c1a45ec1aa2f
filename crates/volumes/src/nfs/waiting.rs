//! A guest whose writes to its volumes wait for room on the host's disk.
//!
//! A program often does not notice a failed write to NFS, so the guest is told to try again later.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use aenv_store::Writer;
use aenv_types::Time;
use aenv_types::disturbance::{Disturbance, Kind, Log};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Result;
use crate::Volume;

/// Longer than a guest's own disk waits, because ending a guest that fills its disk makes room.
const STARVED_AFTER: Duration = Duration::from_secs(30);
/// Linux tries again every 5 s, so a guest that is silent for longer has stopped trying.
const GAVE_UP_AFTER: Duration = Duration::from_secs(12);

/// A guest whose writes have waited too long.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Starved {
    /// See [`aenv_store::is_greedy`].
    pub is_greedy: bool,
}

#[derive(Debug, Default)]
pub struct Waiting {
    /// The bytes that the guest has added to its volumes in this running period.
    taken: AtomicU64,
    refusals: Mutex<Refusals>,
}

#[derive(Debug, Default)]
struct Refusals {
    /// The times of the first and the latest refusal since the guest last added anything.
    streak: Option<(Instant, Instant)>,
    starved: Option<Starved>,
    log: Log,
}

impl Waiting {
    pub fn check_room(&self, volume: &Volume) -> Result<()> {
        volume.check_room(Writer::Guest { taken: self.taken.load(Ordering::Relaxed) })
    }

    pub fn added(&self, volume: &Volume, bytes: u64) {
        volume.allowance.take(bytes);
        self.taken.fetch_add(bytes, Ordering::Relaxed);
        self.refusals.lock().streak = None;
    }

    /// Records a write that found no room. Any `volume` will do, since all are on one filesystem.
    pub fn refused(&self, volume: &Volume) {
        let (space, taken) =
            (rustix::fs::fstatvfs(&volume.root), self.taken.load(Ordering::Relaxed));
        let is_greedy = space.is_ok_and(|space| aenv_store::is_greedy(&space, taken));
        let mut refusals = self.refusals.lock();
        let streak = refusals.streak.filter(|(_, latest)| latest.elapsed() < GAVE_UP_AFTER);
        let first = streak.map_or_else(Instant::now, |(first, _)| first);
        refusals.streak = Some((first, Instant::now()));
        if first.elapsed() >= STARVED_AFTER {
            refusals.starved = Some(Starved { is_greedy });
        }
        if !is_greedy {
            let detail = "a write to a volume waited for room on the host's disk";
            refusals.log.note(Kind::DiskHeld, detail);
        }
    }

    pub fn starved(&self) -> Option<Starved> {
        self.refusals.lock().starved
    }

    pub fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        self.refusals.lock().log.since(since).collect()
    }
}
