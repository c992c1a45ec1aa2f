//! A reader-writer lock for each range of sectors, granted in order of arrival.

use std::ops::Range;

use parking_lot::{Condvar, Mutex};

use crate::Sector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Debug)]
struct Claim {
    ticket: u64,
    range: Range<Sector>,
    access: Access,
}

#[derive(Debug, Default)]
pub(crate) struct RangeLock {
    /// The claims that are held or waiting, oldest first. A thread has at most one.
    claims: Mutex<Vec<Claim>>,
    released: Condvar,
}

pub(crate) struct RangeGuard<'a> {
    lock: &'a RangeLock,
    ticket: u64,
}

impl RangeLock {
    pub(crate) fn lock(&self, range: &Range<Sector>, access: Access) -> RangeGuard<'_> {
        let mut claims = self.claims.lock();
        let ticket = claims.last().map_or(0, |last| last.ticket + 1);
        claims.push(Claim { ticket, range: range.clone(), access });
        let blocks = |other: &Claim| {
            other.ticket < ticket
                && (access == Access::Write || other.access == Access::Write)
                && other.range.start < range.end
                && range.start < other.range.end
        };
        self.released.wait_while(&mut claims, |claims| claims.iter().any(blocks));
        RangeGuard { lock: self, ticket }
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        self.lock.claims.lock().retain(|claim| claim.ticket != self.ticket);
        self.lock.released.notify_all();
    }
}
