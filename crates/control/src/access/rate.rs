//! Token buckets.

use std::collections::HashMap;
use std::time::Instant;

use aenv_types::Team;
use parking_lot::Mutex;

/// A bucket holds this many seconds of its rate.
const BURST_SECONDS: f64 = 5.0;

#[derive(Debug, Default)]
pub(super) struct Bucket {
    /// How far it is from full, so that a new one is full and a change of rate needs no care.
    spent: f64,
    at: Option<Instant>,
}

impl Bucket {
    pub fn take(&mut self, per_second: u32, now: Instant) -> bool {
        let (rate, before) = (f64::from(per_second), self.at.replace(now).unwrap_or(now));
        let size = rate * BURST_SECONDS;
        self.spent = (self.spent.min(size) - rate * (now - before).as_secs_f64()).max(0.0);
        let fits = self.spent + 1.0 <= size;
        self.spent += f64::from(u8::from(fits));
        fits
    }
}

#[derive(Debug, Default)]
pub(super) struct Rates(Mutex<HashMap<Team, Bucket>>);

impl Rates {
    pub fn take(&self, team: &Team, per_second: u32) -> bool {
        let mut buckets = self.0.lock();
        buckets.entry(team.clone()).or_default().take(per_second, Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_bucket_gives_its_burst_and_then_its_rate() {
        let (mut bucket, start) = (Bucket::default(), Instant::now());
        let mut taken_at = |seconds| {
            (0..1000).filter(|_| bucket.take(10, start + Duration::from_secs(seconds))).count()
        };
        assert_eq!([0, 1, 1, 3, 3600].map(&mut taken_at), [50, 10, 0, 20, 50]);
    }
}
