//! What is recorded about a sandbox.

use std::collections::{BTreeMap, VecDeque};

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::agent::Usage;
use crate::checkpoint::Lineage;
use crate::disturbance::Disturbance;
use crate::history::{History, Report};
use crate::network::Egress;
use crate::{
    Machine, RuntimeKind, SandboxId, SnapshotId, Team, TemplateId, Time, VolumeId, disturbance,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: Team,
    pub template: TemplateId,
    /// The template's name when the sandbox was made.
    pub alias: Option<String>,
    pub state: State,
    /// Its latest capture, or what it started from.
    pub snapshot: SnapshotId,
    pub machine: Machine,
    /// What last ran it. Absent until it has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<RuntimeKind>,
    /// When it last started or resumed.
    pub started_at: Time,
    /// When it times out.
    pub end_at: Time,
    /// How often a fault has returned it to its last capture.
    #[serde(default)]
    pub rollbacks: u32,
    /// When a fault last returned it to a capture.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub returned_at: Option<Time>,
    /// When its owner last rolled it back to a checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back_at: Option<Time>,
    #[serde(default)]
    pub lineage: Lineage,
    pub settings: Settings,
}

impl Sandbox {
    /// A tree has the id of its first sandbox.
    pub fn tree(&self) -> &SandboxId {
        self.lineage.tree.as_ref().unwrap_or(&self.id)
    }

    /// The sandbox's pause. A sandbox that is only asleep has none.
    pub fn pause(&self) -> Option<&Pause> {
        match &self.state {
            State::Paused(pause) if !self.is_asleep() => Some(pause),
            _ => None,
        }
    }

    /// The record of a sandbox whose guest was lost to a fault of the platform, if it may return to
    /// its last capture. It is asleep, so it keeps its deadline, and whoever wakes it restores it.
    pub fn rolled_back(&self) -> Option<Self> {
        let pause = Pause { at: crate::now(), memory: true, by_shutdown: false, asleep: true };
        let may = self.settings.on_fault == OnFault::Restore
            && self.state == State::Running
            && self.rollbacks < OnFault::MOST_ROLLBACKS;
        may.then(|| Self { state: State::Paused(pause), ..self.returned() })
    }

    /// The same record, with one more return to an earlier capture counted.
    pub fn returned(&self) -> Self {
        Self { rollbacks: self.rollbacks + 1, returned_at: Some(crate::now()), ..self.clone() }
    }

    /// The latest such return. It is kept in this record so that both are written in one step.
    pub fn last_return(&self) -> Option<Disturbance> {
        let detail = "a fault returned it to its last capture";
        Some(Disturbance::at(self.returned_at?, disturbance::Kind::Returned, detail))
    }

    pub fn is_asleep(&self) -> bool {
        matches!(self.state, State::Paused(Pause { asleep: true, by_shutdown: false, .. }))
    }

    /// When a paused sandbox will be deleted.
    pub fn expires_at(&self) -> Option<Time> {
        let retention = TimeDelta::seconds(self.settings.retention_seconds?.into());
        Some(self.pause()?.at + retention)
    }

    /// When a server should next act on a paused sandbox, unasked.
    pub fn due_at(&self) -> Option<Time> {
        if self.is_asleep() {
            return Some(self.end_at);
        }
        self.pause().filter(|pause| pause.by_shutdown).map(|pause| pause.at).or(self.expires_at())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Running,
    Paused(Pause),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub at: Time,
    /// False if only the disk was kept.
    pub memory: bool,
    /// The server paused it in order to stop, and resumes it when it starts.
    pub by_shutdown: bool,
    /// The server paused it for being idle. To its owner it is still running, and its time runs on.
    /// With `by_shutdown`, it was asleep when the server stopped, and goes back to sleep at the start.
    #[serde(default)]
    pub asleep: bool,
}

/// What its owner chose. A fork inherits all of it but the tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The timeout that was last given at a start or a resume.
    pub timeout_seconds: u32,
    pub on_timeout: OnTimeout,
    pub on_fault: OnFault,
    /// Whether traffic resumes it when it is paused.
    pub auto_resume: bool,
    pub retention_seconds: Option<u32>,
    /// How long it may be idle before it sleeps. Zero is never, and absent is the server's choice.
    pub idle_seconds: Option<u32>,
    /// Absent if the agent is open to all.
    pub agent_token: Option<String>,
    pub ingress: Ingress,
    pub outbound: Outbound,
    pub mounts: Vec<Mount>,
}

/// A volume, and where a guest has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub volume: VolumeId,
    /// The volume's name, which never changes.
    pub name: String,
    pub path: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    #[default]
    Kill,
    Pause,
    PauseDisk,
}

/// What becomes of a running sandbox whose VMM, disk daemon or host dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnFault {
    #[default]
    End,
    /// It returns to its last capture, or to what it started from.
    Restore,
}

impl OnFault {
    /// A guest that brings its VMM down each time must end at last.
    pub const MOST_ROLLBACKS: u32 = 100;
}

/// How the proxy reaches the guest's own ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ingress {
    /// Absent if the ports are open to all.
    pub token: Option<String>,
    /// Replaces the `Host` header; `${PORT}` in it stands for the port.
    pub host_mask: Option<String>,
    pub https_ports: Vec<u16>,
    pub hide_loopback: bool,
}

/// A policy for outbound traffic, as it was given and as it is enforced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outbound {
    pub internet: Option<bool>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub dns_servers: Option<Vec<String>>,
    /// Its header values still hold the placeholders of secrets.
    pub egress: Egress,
}

/// The newest of what a sandbox has logged, of its usage samples, and of its history.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    pub log: VecDeque<LogEntry>,
    pub samples: VecDeque<Sample>,
    #[serde(default)]
    pub history: History,
}

impl Journal {
    /// How many log entries, and how many samples, are kept. That is an hour of samples.
    pub const MOST_ENTRIES: usize = 720;
    /// How a command's line in the log begins.
    pub const COMMAND: &str = "command: ";

    /// Adds `newer` at the end, and drops the oldest entries that do not fit.
    pub fn append(&mut self, newer: Self) {
        fn join<T>(kept: &mut VecDeque<T>, newer: VecDeque<T>) {
            kept.extend(newer);
            kept.drain(..kept.len().saturating_sub(Journal::MOST_ENTRIES));
        }
        join(&mut self.log, newer.log);
        join(&mut self.samples, newer.samples);
        self.history.append(newer.history);
    }

    /// The log less its commands, of which the history says more.
    pub fn into_report(self) -> Report {
        let events = self.log.into_iter().filter(|it| !it.message.starts_with(Self::COMMAND));
        Report { history: self.history, events: events.collect(), ..Report::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LogEntry {
    pub at: DateTime<Utc>,
    pub level: LogLevel,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Info,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub at: Time,
    pub usage: Usage,
}
