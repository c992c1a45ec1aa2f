//! What is timed, what it is compared with, and what it should be.

use std::fmt;
use std::time::{Duration, Instant};

use aenv_types::RuntimeKind;
use serde::Serialize;

/// The first command of every guest, bare or not. The SDKs run it as `bash -l -c true`.
pub const COMMAND: &str = "true";
/// Left before each timed step, so that it does not pay for tidying up after the one before.
pub const GAP: Duration = Duration::from_millis(200);

/// Waits for [`GAP`], and then starts timing.
pub async fn start() -> Instant {
    tokio::time::sleep(GAP).await;
    Instant::now()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    BareRestore,
    BareFirstResult,
    StockSave,
    DiffSave,
    DiffSaveAndFirstResult,
    RuncRun,
    RunscCheckpoint,
    RunscFirstResult,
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
    ForkToFirstResult,
    Rollback,
    RollbackToFirstResult,
    DirectCommand,
    Command,
    ChangedDiffSave,
    ChangedPause,
    ChangedSnapshot,
    ChangedResumeToFirstResult,
    BareEight,
    ForkEight,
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
    RuncTests,
    RunscTests,
    Tests,
    RuncCompile,
    RunscCompile,
    Compile,
    RuncGit,
    RunscGit,
    Git,
    RuncSpawns,
    RunscSpawns,
    Spawns,
    RuncEpisode,
    RunscEpisode,
    Episode,
}

impl Measure {
    pub fn name(self) -> &'static str {
        use Measure::*;
        match self {
            BareRestore => "bare restore (R)",
            BareFirstResult => "bare restore to first result",
            StockSave => "stock full save (S)",
            DiffSave => "bare Diff save",
            DiffSaveAndFirstResult => "bare Diff save and restore to first result",
            RuncRun => "runc run",
            RunscCheckpoint => "runsc checkpoint",
            RunscFirstResult => "runsc create, restore and exec",
            PooledStart => "start, pooled",
            PooledStartToFirstResult => "start to first result, pooled",
            Start => "start, pool empty",
            StartToFirstResult => "start to first result, pool empty",
            Pause => "pause",
            ResumeToVcpus => "resume until the vCPUs run",
            Resume => "resume",
            ResumeToFirstResult => "resume to first result",
            Snapshot => "snapshot",
            Fork => "fork into one",
            ForkToFirstResult => "fork into one, to first result",
            Rollback => "rollback",
            RollbackToFirstResult => "rollback to first result",
            DirectCommand => "command straight to the agent",
            Command => "command through the server",
            ChangedDiffSave => "bare Diff save, 64 MiB changed",
            ChangedPause => "pause, 64 MiB changed",
            ChangedSnapshot => "snapshot, 64 MiB changed",
            ChangedResumeToFirstResult => "resume to first result, 64 MiB changed",
            BareEight => "8 bare restores to first results",
            ForkEight => "fork into 8, to first results",
            IdleSnapshot => "snapshot of an idle sandbox",
            SnapshotAfterWrites => "snapshot after direct disk writes",
            SnapshotDuringWrites => "snapshot during direct disk writes",
            FileWrite => "writing as many bytes to a file",
            SnapshotOfChangedMemory => "snapshot with half of memory changed",
            BareBurst => "16 bare restores to first results",
            ForkBurst => "fork into 16, to first results",
            ColdBurst => "16 starts of a new template, to first results",
            QuietStart => "start to first result, siblings idle",
            StartBesideFreeing => "start to first result, siblings freeing",
            SearchByReplay => "search by replaying each path",
            SearchByFork => "search by fork",
            CreateAtOnce => "each of many creates at once",
            StartBesideFewPaused => "start, a tenth of them paused",
            StartBesideManyPaused => "start, all of them paused",
            RuncTests => "the project's tests, under runc",
            RunscTests => "the project's tests, under runsc",
            Tests => "the project's tests",
            RuncCompile => "five compiles, under runc",
            RunscCompile => "five compiles, under runsc",
            Compile => "five compiles",
            RuncGit => "git init, add and commit, under runc",
            RunscGit => "git init, add and commit, under runsc",
            Git => "git init, add and commit",
            RuncSpawns => "100 spawns, under runc",
            RunscSpawns => "100 spawns, under runsc",
            Spawns => "100 spawns",
            RuncEpisode => "an episode's commands, under runc",
            RunscEpisode => "an episode, under runsc",
            Episode => "an episode, with checkpoints and forks",
        }
    }

    /// The baseline that does the same work, and the most that their ratio should be.
    ///
    /// Firecracker can save just the changed pages by itself, so its captures are held to that.
    pub fn comparison(self, runtime: RuntimeKind) -> Option<(Self, Option<f64>)> {
        use Measure::*;
        let on_firecracker = runtime == RuntimeKind::Firecracker;
        if runtime == RuntimeKind::Gvisor {
            return self.beside_runsc();
        }
        Some(match self {
            Pause | Snapshot if on_firecracker => (DiffSave, Some(1.3)),
            ResumeToFirstResult | RollbackToFirstResult if on_firecracker => {
                (BareFirstResult, Some(1.2))
            }
            ForkToFirstResult if on_firecracker => (DiffSaveAndFirstResult, Some(1.2)),
            ResumeToVcpus if on_firecracker => (BareRestore, None),
            Rollback if on_firecracker => (Resume, None),
            Command if on_firecracker => (DirectCommand, Some(1.2)),
            PooledStart => (BareRestore, Some(0.4)),
            PooledStartToFirstResult => (BareFirstResult, Some(0.3)),
            Start | Resume | Fork => (BareRestore, None),
            StartToFirstResult | ResumeToFirstResult => (BareFirstResult, Some(1.15)),
            ForkToFirstResult | ChangedResumeToFirstResult => (BareFirstResult, None),
            Pause | Snapshot => (StockSave, Some(0.12)),
            ResumeToVcpus => (BareRestore, Some(0.5)),
            Rollback => (Resume, Some(1.2)),
            RollbackToFirstResult => (ResumeToFirstResult, Some(1.2)),
            Command => (DirectCommand, Some(1.1)),
            ChangedPause | ChangedSnapshot => (ChangedDiffSave, Some(1.3)),
            ForkEight => (BareEight, Some(1.15)),
            SnapshotAfterWrites | SnapshotDuringWrites => (IdleSnapshot, Some(1.5)),
            SnapshotOfChangedMemory => (FileWrite, Some(1.3)),
            ForkBurst => (BareBurst, Some(1.15)),
            ColdBurst => (BareBurst, None),
            StartBesideFreeing => (QuietStart, None),
            SearchByFork => (SearchByReplay, Some(0.4)),
            StartBesideManyPaused => (StartBesideFewPaused, Some(1.2)),
            Tests => (RuncTests, None),
            Compile => (RuncCompile, None),
            Git => (RuncGit, None),
            Spawns => (RuncSpawns, None),
            Episode => (RuncEpisode, None),
            _ => return None,
        })
    }

    fn beside_runsc(self) -> Option<(Self, Option<f64>)> {
        use Measure::*;
        Some(match self {
            PooledStartToFirstResult => (RuncRun, Some(1.0)),
            ResumeToFirstResult | ForkToFirstResult => (RunscFirstResult, Some(0.8)),
            StartToFirstResult | RollbackToFirstResult => (RunscFirstResult, None),
            Pause => (RunscCheckpoint, Some(1.1)),
            Snapshot => (RunscCheckpoint, None),
            Tests => (RunscTests, Some(1.2)),
            Compile => (RunscCompile, Some(1.2)),
            Git => (RunscGit, Some(1.2)),
            Spawns => (RunscSpawns, Some(1.2)),
            Episode => (RunscEpisode, Some(1.2)),
            _ => return None,
        })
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
