//! How much long work each team has under way on this node.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_types::{Kind, Refusal, Team};
use parking_lot::Mutex;

use crate::Result;

/// The default limit of a team's builds. It is high, as most of them only wait for a CPU.
const MOST_BUILDS: u32 = 4096;
const MOST_TRANSFERS: u32 = 128;
/// Each transfer may hold one of the runtime's 512 blocking threads.
const MOST_TRANSFERS_OF_ALL: u32 = 320;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Job {
    Build,
    Transfer,
}

type Counts = HashMap<(Job, Team), u32>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Busy(Arc<Mutex<Counts>>);

/// A job counts until this is dropped.
#[derive(Debug)]
pub(crate) struct JobSlot {
    busy: Busy,
    key: (Job, Team),
}

impl Busy {
    fn take(&self, job: Job, team: &Team, most: u32, most_of_all: u32) -> Option<JobSlot> {
        let (mut counts, key) = (self.0.lock(), (job, team.clone()));
        let all: u32 = counts.iter().filter(|((of, _), _)| *of == job).map(|(_, n)| n).sum();
        if all >= most_of_all || counts.get(&key).copied().unwrap_or(0) >= most {
            return None;
        }
        *counts.entry(key.clone()).or_default() += 1;
        Some(JobSlot { busy: self.clone(), key })
    }
}

impl Drop for JobSlot {
    fn drop(&mut self) {
        let mut counts = self.busy.0.lock();
        counts.entry(self.key.clone()).and_modify(|count| *count -= 1);
        counts.retain(|_, count| *count > 0);
    }
}

subject! {
    /// Counts the caller's builds and transfers against their limits.
    pub(crate) struct Jobs { busy: Busy }
}

impl Jobs {
    pub(crate) fn begin(&self, job: Job) -> Result<JobSlot> {
        let team = self.team();
        let (what, most, most_of_all) = match job {
            Job::Build => {
                let quota = self.catalog.teams.roster().quota(team).builds;
                ("builds, pulls and pushes", quota.unwrap_or(MOST_BUILDS), u32::MAX)
            }
            Job::Transfer => {
                ("uploads, imports and exports", MOST_TRANSFERS, MOST_TRANSFERS_OF_ALL)
            }
        };
        self.busy.take(job, team, most, most_of_all).ok_or_else(|| {
            let message = format!("the maximum number of concurrent {what} is reached");
            Refusal::new(Kind::Full, message)
                .hint(format!("team `{team}` may have {most} at once; retry when one has ended"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_held_against_its_team_and_against_all() {
        let busy = Busy::default();
        let take = |team: &str| busy.take(Job::Transfer, &team.parse().unwrap(), 2, 3);
        let (first, _second) = (take("a").unwrap(), take("a").unwrap());
        assert!(take("a").is_none());
        let _third = take("b").unwrap();
        assert!(take("b").is_none());
        drop(first);
        assert!(take("b").is_some());
    }
}
