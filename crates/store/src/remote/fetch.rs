//! Fetching each chunk once, however many readers miss it at the same time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::thread;

use bytes::Bytes;

use super::{BATCH, Chunks, Origin, Remote};
use crate::cache::Admission;
use crate::chunk::in_memory;
use crate::peers::STRIPE;
use crate::{Fault, Result, StoreError};

/// One request for neighbouring chunks.
#[derive(Debug)]
pub(super) struct Flight {
    first: u64,
    outcome: OnceLock<Result<Chunks>>,
}

impl Flight {
    pub(super) fn wait(&self, index: u64) -> Result<&Bytes> {
        let chunks = self.outcome.wait().as_ref().map_err(Clone::clone)?;
        chunks[in_memory(index - self.first)].as_ref().map_err(Clone::clone)
    }
}

/// A flight's request that is still to be made. However it ends, the flight's waiters wake.
struct Job {
    remote: Arc<Remote>,
    chunks: Range<u64>,
    admission: Admission,
    flight: Arc<Flight>,
    outcome: Option<Result<Chunks>>,
}

impl Job {
    fn run(mut self) {
        let Self { remote, admission, .. } = &self;
        let outcome = remote.fetch(self.chunks.clone());
        for (index, bytes) in self.chunks.clone().zip(outcome.iter().flatten()) {
            if let (Ok(bytes), false) = (bytes, remote.is_zero(index)) {
                remote.cache.insert(remote.key(index), bytes, *admission);
            }
        }
        self.outcome = Some(outcome);
    }

    fn spawn(self) {
        // If there is no thread for it, the job is dropped, which is an error for its waiters.
        let _ = thread::Builder::new().name("store-fetch".into()).spawn(move || self.run());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let mut flights = self.remote.flights.lock();
        self.chunks.clone().for_each(|index| drop(flights.remove(&index)));
        drop(flights);
        let outcome = self.outcome.take().unwrap_or_else(|| {
            let (id, reason) = (self.remote.id.clone(), "no thread could do it".to_owned());
            Err(StoreError::Remote { action: "fetch", id, fault: Fault::Unavailable, reason })
        });
        self.flight.outcome.get_or_init(|| outcome);
    }
}

/// The flights that bring some chunks, and the jobs of those that are new.
#[derive(Default)]
pub(super) struct Claim {
    flights: BTreeMap<u64, Arc<Flight>>,
    jobs: Vec<Job>,
}

impl Claim {
    /// Makes one request on this thread, and any others beside it.
    pub(super) fn fetch(self) -> BTreeMap<u64, Arc<Flight>> {
        let mut jobs = self.jobs.into_iter();
        let own = jobs.next();
        jobs.for_each(Job::spawn);
        own.into_iter().for_each(Job::run);
        self.flights
    }

    pub(super) fn fetch_in_background(self) {
        self.jobs.into_iter().for_each(Job::spawn);
    }
}

impl Remote {
    /// Finds or starts a flight for each of these ascending chunks that needs one.
    pub(super) fn claim(
        self: &Arc<Self>,
        indexes: impl Iterator<Item = u64>,
        admission: Admission,
        even_cached: bool,
    ) -> Claim {
        // A request waits for one home alone, or two homes could each wait for the other.
        let stripe = match &self.origin {
            Origin::Stored(stored) if stored.shared.peers().are_any() => STRIPE,
            _ => u64::MAX,
        };
        let (mut claim, mut flights) = (Claim::default(), self.flights.lock());
        for index in indexes.filter(|&index| !self.is_zero(index)) {
            if let Some(flight) = flights.get(&index) {
                claim.flights.insert(index, Arc::clone(flight));
                continue;
            }
            if !even_cached && self.cache.contains(self.key(index)) {
                continue;
            }
            let reaches = |job: &Job| {
                index - job.chunks.start < BATCH
                    && index / stripe == job.chunks.start / stripe
                    && (job.chunks.end..index).all(|between| self.is_zero(between))
            };
            if !claim.jobs.last().is_some_and(reaches) {
                let flight = Arc::new(Flight { first: index, outcome: OnceLock::new() });
                let (remote, chunks) = (Arc::clone(self), index..index);
                claim.jobs.push(Job { remote, chunks, admission, flight, outcome: None });
            }
            if let Some(job) = claim.jobs.last_mut() {
                job.chunks.end = index + 1;
                flights.insert(index, Arc::clone(&job.flight));
                claim.flights.insert(index, Arc::clone(&job.flight));
            }
        }
        claim
    }
}
