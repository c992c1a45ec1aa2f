//! What is timed, what it is compared with, and what it should be.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    BareRestore,
    BareFirstResult,
    StockSave,
    PooledStart,
    PooledStartToFirstResult,
    Start,
    StartToFirstResult,
    Pause,
    ResumeToVcpus,
    Resume,
    ResumeToFirstResult,
    Snapshot,
    Fork,
    Rollback,
    RollbackToFirstResult,
    DirectCommand,
    Command,
    IdleSnapshot,
    SnapshotAfterWrites,
    SnapshotDuringWrites,
    FileWrite,
    SnapshotOfChangedMemory,
    BareBurst,
    ForkBurst,
    ColdBurst,
    QuietStart,
    StartBesideFreeing,
    SearchByReplay,
    SearchByFork,
    CreateAtOnce,
    StartBesideFewPaused,
    StartBesideManyPaused,
}

impl Measure {
    /// Its name, the baseline that does the same work, and the most that their ratio should be.
    pub fn describe(self) -> (&'static str, Option<Self>, Option<f64>) {
        use Measure::*;
        match self {
            BareRestore => ("bare restore (R)", None, None),
            BareFirstResult => ("bare restore to first result", None, None),
            StockSave => ("stock full save (S)", None, None),
            PooledStart => ("start, pooled", Some(BareRestore), Some(0.4)),
            PooledStartToFirstResult => {
                ("start to first result, pooled", Some(BareFirstResult), Some(0.3))
            }
            Start => ("start, pool empty", Some(BareRestore), None),
            StartToFirstResult => {
                ("start to first result, pool empty", Some(BareFirstResult), Some(1.15))
            }
            Pause => ("pause", Some(StockSave), Some(0.12)),
            ResumeToVcpus => ("resume until the vCPUs run", Some(BareRestore), Some(0.5)),
            Resume => ("resume", Some(BareRestore), None),
            ResumeToFirstResult => ("resume to first result", Some(BareFirstResult), Some(1.15)),
            Snapshot => ("snapshot", Some(StockSave), Some(0.12)),
            Fork => ("fork into one", Some(BareRestore), None),
            Rollback => ("rollback", Some(Resume), Some(1.2)),
            RollbackToFirstResult => {
                ("rollback to first result", Some(ResumeToFirstResult), Some(1.2))
            }
            SearchByReplay => ("search by replaying each path", None, None),
            SearchByFork => ("search by fork", Some(SearchByReplay), Some(0.4)),
            DirectCommand => ("command straight to the agent", None, None),
            Command => ("command through the server", Some(DirectCommand), Some(1.1)),
            IdleSnapshot => ("snapshot of an idle sandbox", None, None),
            SnapshotAfterWrites => {
                ("snapshot after direct disk writes", Some(IdleSnapshot), Some(1.5))
            }
            SnapshotDuringWrites => {
                ("snapshot with that writer still running", Some(IdleSnapshot), Some(1.5))
            }
            FileWrite => ("writing as many bytes to a file", None, None),
            SnapshotOfChangedMemory => {
                ("snapshot with half of memory changed", Some(FileWrite), Some(1.3))
            }
            BareBurst => ("16 bare restores to first results", None, None),
            ForkBurst => ("fork into 16, to first results", Some(BareBurst), Some(1.15)),
            ColdBurst => ("16 starts of a new template, to first results", Some(BareBurst), None),
            QuietStart => ("start to first result, siblings idle", None, None),
            StartBesideFreeing => {
                ("start to first result, siblings freeing", Some(QuietStart), None)
            }
            CreateAtOnce => ("each of many creates at once", None, None),
            StartBesideFewPaused => ("start, a tenth of them paused", None, None),
            StartBesideManyPaused => {
                ("start, all of them paused", Some(StartBesideFewPaused), Some(1.2))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Target {
    pub fn is_met(self, value: f64) -> bool {
        match self {
            Self::AtMost(most) => value <= most,
            Self::AtLeast(least) => value >= least,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(most) => write!(f, "at most {most}"),
            Self::AtLeast(least) => write!(f, "at least {least}"),
        }
    }
}
