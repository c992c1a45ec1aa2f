//! A failure as a user is told of it: what failed, why, and what to do.

use std::fmt;

use aenv_catalog::{CatalogError, OverQuota};
use aenv_cluster::{Member, PeerError};
use aenv_node::build::{ArchiveError, StepError};
use aenv_node::storage::NoRoom;
use aenv_node::{AgentError, CapacityError, CaptureError, CommandError, PlaceholderError};
use aenv_node::{CopyError, End, InspectError, PrepareError, RestoreError};
use aenv_types::causes;
use aenv_types::end::Cause;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Invalid,
    /// The key's role does not allow it.
    Forbidden,
    /// The team has as many of these as it may, until it deletes some.
    OverQuota,
    NotFound,
    /// The sandbox is not found because it has ended.
    Ended(Cause),
    /// The request is sound, but not in the state that things are in.
    Conflict,
    /// The guest's agent does not answer.
    Unresponsive,
    /// There is no room now. There may be later.
    Full,
    /// The team sends more requests than it may.
    TooFast,
    /// Nothing was done, and another node or a later server can do it.
    Stopping,
    /// Nothing was done, as another node has the sandbox.
    Elsewhere,
    /// The database or a node does not answer. It may later.
    Down,
    /// The store or a registry does not answer. It may later.
    Unavailable,
    /// A fault of the platform, not of the request or the guest.
    Fault,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: Kind,
    pub message: String,
    pub hint: Option<String>,
}

impl Refusal {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn silent(node: &Member, error: &PeerError) -> Self {
        Self::new(Kind::Down, format!("cannot ask node {}: {error}", node.entry.name))
    }

    /// Says what could not be done: "cannot {action}: {why}".
    pub(crate) fn cannot(self, action: impl fmt::Display) -> Self {
        Self { message: format!("cannot {action}: {}", self.message), ..self }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl std::error::Error for Refusal {}

impl From<CatalogError> for Refusal {
    fn from(error: CatalogError) -> Self {
        match error {
            CatalogError::OverQuota(over) => over.into(),
            CatalogError::Fenced(_) => Self::new(Kind::Elsewhere, error.to_string()),
            CatalogError::Unreachable(_) => Self::new(Kind::Down, causes(&error)),
            error if error.is_full() => Self::new(Kind::Full, causes(&error)).hint(NoRoom::HINT),
            error => Self::new(Kind::Fault, causes(&error)),
        }
    }
}

impl From<OverQuota> for Refusal {
    fn from(over: OverQuota) -> Self {
        let kind = if over.may_pass { Kind::Full } else { Kind::OverQuota };
        Self::new(kind, over.to_string())
            .hint("`aenv team show` has the quotas; an admin sets them")
    }
}

impl From<PlaceholderError> for Refusal {
    fn from(error: PlaceholderError) -> Self {
        match error {
            PlaceholderError::Unknown(_) => Self::invalid(error.to_string()),
            PlaceholderError::Catalog(error) => error.into(),
        }
    }
}

impl From<CommandError> for Refusal {
    fn from(error: CommandError) -> Self {
        const REBOOT: &str =
            "connecting with `memory: false` boots its disk, without its processes";
        let (kind, hint) = match error {
            CommandError::Catalog(error) => return error.into(),
            CommandError::Unstored(error) => return error.into(),
            CommandError::Settle(error) => return error.into(),
            CommandError::NoRoom(_) => (Kind::Full, Some(NoRoom::HINT)),
            CommandError::Capture(CaptureError::Record(ref error)) if error.is_unreachable() => {
                (Kind::Down, None)
            }
            CommandError::Lapsed => (Kind::Down, None),
            CommandError::NotFound => (Kind::NotFound, Some("`aenv list` shows them all")),
            CommandError::SnapshotGone | CommandError::CheckpointGone => (Kind::NotFound, None),
            CommandError::OtherTree | CommandError::OtherSize => (Kind::Invalid, None),
            CommandError::VolumeGone(_) => (Kind::Invalid, None),
            CommandError::Paused | CommandError::InUse => (Kind::Conflict, None),
            CommandError::Resize => (Kind::Invalid, Some(REBOOT)),
            CommandError::Stopping | CommandError::Drained => (Kind::Stopping, None),
            CommandError::Unhealthy(_) => (Kind::Unresponsive, None),
            CommandError::Restore(ref error @ RestoreError::Incompatible { .. }) => {
                (restore_kind(error), Some(REBOOT))
            }
            CommandError::Restore(ref error) => (restore_kind(error), None),
            CommandError::Capture(CaptureError::Flush(AgentError::Silent(_))) => {
                (Kind::Unresponsive, None)
            }
            CommandError::Torn(_) | CommandError::Capture(_) | CommandError::Crashed => {
                (Kind::Fault, None)
            }
        };
        Self { kind, message: causes(&error), hint: hint.map(str::to_owned) }
    }
}

impl From<PrepareError> for Refusal {
    fn from(error: PrepareError) -> Self {
        let kind = match error {
            PrepareError::Storage(failure) => return failure.into(),
            PrepareError::Catalog(error) => return error.into(),
            PrepareError::Capacity(ref error) => capacity_kind(error),
            PrepareError::Boot(ref error) => restore_kind(error),
            PrepareError::Gone => Kind::NotFound,
            PrepareError::Stopping => Kind::Stopping,
            PrepareError::Capture(_) => Kind::Fault,
        };
        Self::new(kind, causes(&error))
    }
}

impl From<InspectError> for Refusal {
    fn from(error: InspectError) -> Self {
        let kind = match error {
            InspectError::Prepare(error) => return error.into(),
            InspectError::Gone => Kind::NotFound,
            InspectError::Restore(ref error) => restore_kind(error),
            // Only what the guest did to its agent or its filesystem leads to these.
            InspectError::Settle(CaptureError::Flush(ref error))
            | InspectError::Read(ref error)
                if !matches!(error, AgentError::Ended(End::PlatformFault(_))) =>
            {
                Kind::Unresponsive
            }
            InspectError::Settle(_) | InspectError::Read(_) => Kind::Fault,
        };
        Self::new(kind, causes(&error))
    }
}

impl From<CopyError> for Refusal {
    fn from(error: CopyError) -> Self {
        let error = match error {
            CopyError::Source(error) => return error.into(),
            CopyError::Transfer(error) => error,
        };
        let kind = match error {
            StepError::Refused(_) | StepError::Archive(ArchiveError::TooLarge) => Kind::Invalid,
            StepError::NoRoom(_) => Kind::Full,
            StepError::Agent(AgentError::Ended(End::PlatformFault(_))) => Kind::Fault,
            StepError::Agent(AgentError::Ended(ref end)) => {
                end.cause().map_or(Kind::Conflict, Kind::Ended)
            }
            StepError::Agent(_) => Kind::Unresponsive,
            _ => Kind::Fault,
        };
        Self::new(kind, causes(&error))
    }
}

fn restore_kind(error: &RestoreError) -> Kind {
    match error {
        RestoreError::Capacity(error) => capacity_kind(error),
        RestoreError::Incompatible { .. } => Kind::Conflict,
        RestoreError::Agent(AgentError::MountPoint(_) | AgentError::Startup(_)) => Kind::Invalid,
        RestoreError::Agent(AgentError::Silent(_)) => Kind::Unresponsive,
        error if error.is_full() => Kind::Full,
        error if error.is_unavailable() => Kind::Unavailable,
        _ => Kind::Fault,
    }
}

fn capacity_kind(error: &CapacityError) -> Kind {
    if matches!(error, CapacityError::Full) { Kind::Full } else { Kind::Invalid }
}
