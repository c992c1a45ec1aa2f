//! What the platform did to a running sandbox that its programs may have felt.
//!
//! A failure that overlaps a disturbance says nothing of the agent. So nothing that a guest can do
//! on a healthy host may be recorded as one.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Time, now};

/// Two sightings of one kind that are closer than this are one disturbance.
const SAME_SPELL: Duration = Duration::from_secs(5);
/// Past this many in one log, the latest of each kind only grows longer.
const MOST_SPELLS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = DisturbanceKind)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Mirror,
    Resolver,
    /// The process that serves its DNS, proxy, mirrors and volumes was replaced.
    Services,
    /// Its reads or writes waited for the store, or for room on the host's disk.
    DiskHeld,
    DiskFailed,
    /// Its VMM or a daemon that it depends on did not run.
    Stall,
    /// It was paused for a while without its owner's asking, which breaks its connections.
    Sleep,
    /// A fault returned it to its last capture.
    Returned,
    /// The guest ran on, but its clients had to wait and no server watched for stalls.
    ServerAway,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mirror => "mirror",
            Self::Resolver => "resolver",
            Self::Services => "services",
            Self::DiskHeld => "disk_held",
            Self::DiskFailed => "disk_failed",
            Self::Stall => "stall",
            Self::Sleep => "sleep",
            Self::Returned => "returned",
            Self::ServerAway => "server_away",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Disturbance {
    pub kind: Kind,
    /// When it was first seen.
    pub from: DateTime<Utc>,
    /// When it was last seen.
    pub until: DateTime<Utc>,
    pub detail: String,
}

impl Disturbance {
    pub fn at(time: Time, kind: Kind, detail: impl Into<String>) -> Self {
        Self { kind, from: time, until: time, detail: detail.into() }
    }

    /// Whether the sandbox still lacks what this lost. Only a rollback by its owner ends that.
    pub fn is_lasting(&self, rolled_back_at: Option<Time>) -> bool {
        matches!(self.kind, Kind::DiskFailed | Kind::Returned)
            && rolled_back_at.is_none_or(|at| at < self.until)
    }
}

/// A bounded list of disturbances, in which repeated sightings are joined.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Log(Vec<Disturbance>);

impl Log {
    /// Records a sighting now, and returns true if it begins a new disturbance.
    pub fn note(&mut self, kind: Kind, detail: impl Into<String>) -> bool {
        self.add(Disturbance::at(now(), kind, detail))
    }

    /// As [`Self::note`], for one that was seen elsewhere.
    pub fn add(&mut self, new: Disturbance) -> bool {
        let is_full = self.0.len() >= MOST_SPELLS;
        match self.0.iter_mut().rfind(|known| known.kind == new.kind) {
            Some(last) if is_full || new.from <= last.until + SAME_SPELL => {
                last.until = last.until.max(new.until);
                false
            }
            _ => {
                self.0.push(new);
                true
            }
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Disturbance> {
        self.0.iter().cloned()
    }

    /// Those that were last seen at `time` or later.
    pub fn since(&self, time: Time) -> impl Iterator<Item = Disturbance> {
        self.0.iter().filter(move |it| it.until >= time).cloned()
    }
}

/// A disturbance as the API shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = ReportedDisturbance)]
pub struct Reported {
    #[serde(flatten)]
    pub disturbance: Disturbance,
    pub lasting: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sightings_are_joined_and_a_full_log_forgets_no_moment() {
        let (mut log, start) = (Log::default(), now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(log.add(Disturbance::at(at(0), Kind::Stall, "")));
        assert!(!log.add(Disturbance::at(at(4), Kind::Stall, "")));
        assert!(log.add(Disturbance::at(at(4), Kind::Mirror, "")));
        assert_eq!(Vec::from_iter(log.since(at(4)).map(|it| it.from)), [at(0), at(4)]);

        for minute in 1..=1000 {
            log.add(Disturbance::at(at(60 * minute), Kind::Stall, ""));
        }
        assert!(log.add(Disturbance::at(at(60_000), Kind::Sleep, "")));
        assert_eq!(log.since(start).count(), MOST_SPELLS + 1);
        assert_eq!(log.since(at(60_000)).count(), 2);
    }

    #[test]
    fn a_loss_lasts_until_the_owner_rolls_back() {
        let (time, second) = (now(), Duration::from_secs(1));
        let lost = Disturbance::at(time, Kind::Returned, "");
        assert!(lost.is_lasting(None) && lost.is_lasting(Some(time - second)));
        assert!(!lost.is_lasting(Some(time + second)));
        assert!(!Disturbance::at(time, Kind::Stall, "").is_lasting(None));
    }
}
