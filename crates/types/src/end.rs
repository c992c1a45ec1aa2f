//! Why sandboxes end, and what is kept of that.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::disturbance::Disturbance;
use crate::sandbox::Sandbox;
use crate::{Blame, Kind, SandboxId, Team, TemplateId, Time, disturbance, now};

const MOST_DETAIL_CHARS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Killed,
    TimedOut,
    OutOfMemory,
    OutOfDisk,
    Crashed,
    ShutDown,
    PlatformFault,
}

impl Cause {
    pub const ALL: [Self; 7] = [
        Self::Killed,
        Self::TimedOut,
        Self::OutOfMemory,
        Self::OutOfDisk,
        Self::Crashed,
        Self::ShutDown,
        Self::PlatformFault,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Killed => "killed",
            Self::TimedOut => "timed_out",
            Self::OutOfMemory => "out_of_memory",
            Self::OutOfDisk => "out_of_disk",
            Self::Crashed => "crashed",
            Self::ShutDown => "shut_down",
            Self::PlatformFault => "platform_fault",
        }
    }

    /// Whose fault this cause is when nothing else is known.
    fn blame(self) -> Blame {
        match self {
            Self::Killed => Blame::Caller,
            Self::PlatformFault => Blame::Platform,
            _ => Blame::Agent,
        }
    }
}

impl FromStr for Cause {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = || format!("a cause is one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL.into_iter().find(|cause| cause.name() == text).ok_or_else(unknown)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The first two have the words that E2B's SDKs use, which programs look for.
        f.write_str(match self {
            Self::Killed => "the sandbox was killed or reached its end of life: it was killed",
            Self::TimedOut => "the sandbox was killed or reached its end of life: it timed out",
            Self::OutOfMemory => "the sandbox's guest ran out of memory",
            Self::OutOfDisk => "the sandbox's guest filled its host's disk",
            Self::Crashed => "the sandbox's guest crashed",
            Self::ShutDown => "the sandbox's guest shut down",
            Self::PlatformFault => "the sandbox was lost to a fault of the platform",
        })
    }
}

/// Why a sandbox's guest stopped. An end that the guest caused has its console's last lines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Killed,
    TimedOut,
    /// The lease of the run that it belongs to was not renewed.
    Abandoned,
    /// The guest has stopped, but the sandbox goes on. The same is true after a rollback.
    Paused,
    RolledBack,
    OutOfMemory(String),
    OutOfDisk(String),
    Crashed(String),
    ShutDown(String),
    PlatformFault(String),
}

impl End {
    fn parts(&self) -> Option<(Cause, Option<&str>)> {
        Some(match self {
            Self::Paused | Self::RolledBack => return None,
            Self::Abandoned => (Cause::TimedOut, Some("the lease of its run was not renewed")),
            Self::Killed => (Cause::Killed, None),
            Self::TimedOut => (Cause::TimedOut, None),
            Self::OutOfMemory(detail) => (Cause::OutOfMemory, Some(detail)),
            Self::OutOfDisk(detail) => (Cause::OutOfDisk, Some(detail)),
            Self::Crashed(detail) => (Cause::Crashed, Some(detail)),
            Self::ShutDown(detail) => (Cause::ShutDown, Some(detail)),
            Self::PlatformFault(detail) => (Cause::PlatformFault, Some(detail)),
        })
    }

    pub fn cause(&self) -> Option<Cause> {
        Some(self.parts()?.0)
    }

    pub fn blame(&self) -> Blame {
        match self {
            // The server cannot tell whether renewals were never sent, or were lost on the way.
            Self::Abandoned => Blame::Platform,
            _ => self.cause().map_or(Blame::Caller, Cause::blame),
        }
    }

    /// How to refuse a call that this end has cut short.
    pub fn kind(&self) -> Kind {
        match self.cause() {
            None => Kind::Conflict,
            Some(Cause::PlatformFault) => Kind::Fault,
            Some(cause) => Kind::Ended(cause, self.blame()),
        }
    }

    /// Whether `disturbance` could have led to this end, which is then not the agent's fault.
    fn may_come_of(&self, disturbance: &Disturbance, sandbox: &Sandbox) -> bool {
        // A sleep costs no time, as the next request wakes the sandbox.
        let cost_time =
            disturbance.kind != disturbance::Kind::Sleep && disturbance.until >= sandbox.started_at;
        self.blame() == Blame::Agent
            && (disturbance.is_lasting(sandbox.rolled_back_at)
                || *self == Self::TimedOut && cost_time)
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            None if *self == Self::RolledBack => f.write_str("the sandbox was rolled back"),
            None => f.write_str("the sandbox was paused"),
            Some((cause, None)) => cause.fmt(f),
            Some((cause, Some(detail))) => write!(f, "{cause}: {detail}"),
        }
    }
}

/// What outlives a sandbox. It has no token and no variable, so any key of the team may read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub sandbox: SandboxId,
    pub team: Team,
    pub template: TemplateId,
    pub alias: Option<String>,
    pub metadata: BTreeMap<String, String>,
    /// When it last started or resumed.
    pub started_at: Time,
    pub ended_at: Time,
    pub cause: Cause,
    /// Absent where it follows from the cause.
    blame: Option<Blame>,
    /// When its owner last rolled it back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back_at: Option<Time>,
    /// An explanation for people, which may quote the guest.
    pub detail: Option<String>,
}

impl Ended {
    pub fn new(sandbox: Sandbox, end: &End, disturbances: &[Disturbance]) -> Option<Self> {
        let (cause, detail) = end.parts()?;
        let is_excused = disturbances.iter().any(|it| end.may_come_of(it, &sandbox));
        let blame = if is_excused { Blame::Platform } else { end.blame() };
        Some(Self {
            blame: Some(blame).filter(|blame| *blame != cause.blame()),
            sandbox: sandbox.id,
            team: sandbox.team,
            template: sandbox.template,
            alias: sandbox.alias,
            metadata: sandbox.settings.metadata,
            started_at: sandbox.started_at,
            ended_at: now(),
            rolled_back_at: sandbox.rolled_back_at,
            cause,
            detail: detail.map(|detail| detail.chars().take(MOST_DETAIL_CHARS).collect()),
        })
    }

    pub fn blame(&self) -> Blame {
        self.blame.unwrap_or(self.cause.blame())
    }
}

/// An [`Ended`] as the API shows it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxEnd {
    #[serde(rename = "sandboxID")]
    pub sandbox: String,
    #[serde(rename = "templateID")]
    pub template: String,
    pub alias: Option<String>,
    pub metadata: BTreeMap<String, String>,
    /// When it last started or resumed.
    pub started_at: DateTime<Utc>,
    pub ended_at: DateTime<Utc>,
    pub cause: Cause,
    pub fault: Blame,
    /// For people. It may hold the guest's own words.
    pub detail: Option<String>,
}

impl SandboxEnd {
    pub fn of(ended: &Ended) -> Self {
        Self {
            sandbox: ended.sandbox.to_string(),
            template: ended.template.to_string(),
            alias: ended.alias.clone(),
            metadata: ended.metadata.clone(),
            started_at: ended.started_at,
            ended_at: ended.ended_at,
            cause: ended.cause,
            fault: ended.blame(),
            detail: ended.detail.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_has_one_name_in_records_queries_and_errors() {
        for cause in Cause::ALL {
            assert_eq!(serde_json::json!(cause), cause.name());
            assert_eq!(cause.name().parse(), Ok(cause));
        }
    }
}
