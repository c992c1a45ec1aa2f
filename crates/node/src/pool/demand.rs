//! How many of something to keep ready, going by how it has been asked for.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Requests this close to the first of a burst belong to it. A pool cannot refill in less.
const BURST: Duration = Duration::from_secs(1);
const REMEMBERED_FOR: Duration = Duration::from_secs(120);

/// When each recent burst began, and its size.
#[derive(Debug, Default)]
pub(super) struct Demand(VecDeque<(Instant, usize)>);

impl Demand {
    pub fn note(&mut self, now: Instant) {
        match self.0.back_mut() {
            Some((began, size)) if now - *began < BURST => *size += 1,
            _ => self.0.push_back((now, 1)),
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        while self.0.pop_front_if(|(began, _)| now - *began > REMEMBERED_FOR).is_some() {}
    }

    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    pub fn largest(&self) -> usize {
        self.0.iter().map(|&(_, size)| size).max().unwrap_or(0)
    }

    /// The largest burst that has come twice, and one to spare. Training often takes one burst of
    /// a template and never another, and refilling after it would double the work.
    pub fn recurring(&self) -> usize {
        let (mut largest, mut second) = (0, 0);
        for &(_, size) in &self.0 {
            (largest, second) = (largest.max(size), second.max(largest.min(size)));
        }
        if second == 0 { 0 } else { second + 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(bursts: &[(u64, usize)], seconds: u64) -> usize {
        let (start, mut demand) = (Instant::now(), Demand::default());
        for &(at, size) in bursts {
            (0..size).for_each(|_| demand.note(start + Duration::from_secs(at)));
        }
        demand.forget_old(start + Duration::from_secs(seconds));
        demand.recurring()
    }

    #[test]
    fn only_demand_that_recurs_is_kept_ready_and_not_for_ever() {
        assert_eq!(after(&[(0, 16)], 1), 0);
        assert_eq!(after(&[(0, 16), (30, 1)], 31), 2);
        assert_eq!(after(&[(0, 16), (30, 1), (60, 20)], 61), 17);
        assert_eq!(after(&[(0, 16), (30, 1), (60, 20)], 170), 0);
    }
}
