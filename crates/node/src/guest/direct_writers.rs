//! Keeps the guests whose writes bypass the disk daemon out of the host's reserve.
//!
//! gVisor maps a file of the host's for what its guest writes, and a full disk would be an I/O error
//! there. So the free space is watched, more closely as it shrinks, and a guest that writes past its
//! share is stopped until there is room. If something else takes the whole reserve, all are stopped.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_disks::{Lease, Starving};
use aenv_store::{Scratch, Writer, is_full, is_greedy};
use aenv_types::disturbance::{Disturbance, Kind};
use aenv_types::now;
use aenv_vmm::{Meter, Process};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::watch::Watched;

/// About as fast as all guests together can write.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
const LEAST_PAUSE: Duration = Duration::from_millis(2);
const MOST_PAUSE: Duration = Duration::from_secs(1);

struct Guest {
    watched: Weak<Watched>,
    meter: Meter,
    hold: Box<dyn Fn(bool) + Send + Sync>,
    /// One that is this guest's alone, by which it learns that it has been picked to end.
    lease: Lease,
    /// What it had filled at the last look.
    taken: u64,
    /// It has written past its share, and is not stopped merely in case it writes.
    wants_room: bool,
    /// Since when it has been stopped, and whether it has more than its fair share.
    held: Option<(Instant, bool)>,
}

pub(crate) struct DirectWriters {
    scratch: Scratch,
    guests: Mutex<Vec<Guest>>,
    added: Notify,
}

impl std::fmt::Debug for DirectWriters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DirectWriters").finish_non_exhaustive()
    }
}

impl DirectWriters {
    pub fn new(scratch: Scratch) -> Self {
        Self { scratch, guests: Mutex::default(), added: Notify::new() }
    }

    /// Watches a guest for as long as `watched` lives, if it is such a writer.
    pub fn add(&self, process: &Process, watched: &Arc<Watched>, lease: &Lease) {
        let meter = process.meter().clone();
        let Some(taken) = meter.disk_bytes() else { return };
        let (watched, hold) = (Arc::downgrade(watched), Box::new(process.holder()));
        self.guests.lock().push(Guest {
            watched,
            meter,
            hold,
            lease: lease.clone(),
            taken,
            wants_room: false,
            held: None,
        });
        self.added.notify_one();
    }

    pub fn starving(&self) -> Vec<Starving> {
        let starving = |guest: &Guest| {
            let (since, is_greedy) = guest.held.filter(|_| guest.wants_room)?;
            Some(Starving {
                lease: guest.lease.clone(),
                taken: guest.taken,
                waited: since.elapsed(),
                is_greedy,
            })
        };
        self.guests.lock().iter().filter_map(starving).collect()
    }

    pub async fn hold_at_the_reserve(&self) {
        let mut last_free = u64::MAX;
        loop {
            self.guests.lock().retain(|guest| guest.watched.strong_count() > 0);
            if self.guests.lock().is_empty() {
                self.added.notified().await;
            }
            let room = self.look(&mut last_free);
            let pause = Duration::from_millis(room / BYTES_PER_MILLISECOND);
            tokio::time::sleep(pause.clamp(LEAST_PAUSE, MOST_PAUSE)).await;
        }
    }

    /// Returns how much is free above the reserve.
    fn look(&self, last_free: &mut u64) -> u64 {
        let Ok(space) = rustix::fs::statvfs(&self.scratch.dir) else { return u64::MAX };
        let room = self.scratch.reserve.room(&space, Writer::NewWork).ok();
        let has_changed = std::mem::replace(last_free, space.f_bavail) != space.f_bavail;
        for guest in self.guests.lock().iter_mut() {
            if guest.held.is_none() && (room.is_some() || !(has_changed || is_full(&space))) {
                continue;
            }
            let Some(watched) = guest.watched.upgrade() else { continue };
            let taken = guest.meter.disk_bytes().unwrap_or(0);
            let is_writing = std::mem::replace(&mut guest.taken, taken) < taken || guest.wants_room;
            guest.wants_room =
                is_writing && self.scratch.reserve.room(&space, Writer::Guest { taken }).is_err();
            let must_wait = guest.wants_room || is_full(&space);
            if must_wait != guest.held.is_some() {
                watched.is_held.fetch_or(must_wait, Ordering::Relaxed);
                (guest.hold)(must_wait);
                watched.is_held.store(must_wait, Ordering::Relaxed);
                guest.held = must_wait.then(|| (Instant::now(), is_greedy(&space, taken)));
            }
            if guest.held.is_some_and(|(_, is_greedy)| !is_greedy) {
                watched.add(Disturbance::at(
                    now(),
                    Kind::DiskHeld,
                    "a write waited for room on the host's disk",
                ));
            }
        }
        room.unwrap_or(0)
    }
}
