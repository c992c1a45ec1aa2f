//! A failure as a user is told of it: what failed, why, and what to do.

use std::fmt;

use aenv_catalog::CatalogError;
use aenv_node::storage::NoRoom;
use aenv_node::{AgentError, CapacityError, CaptureError, CommandError, PlaceholderError};
use aenv_node::{PrepareError, RestoreError};
use aenv_types::causes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    NotFound,
    /// The request is sound, but not in the state that things are in.
    Conflict,
    /// The guest's agent does not answer.
    Unresponsive,
    /// There is no room now. There may be later.
    Full,
    Stopping,
    /// The store or a registry does not answer. It may later.
    Unavailable,
    /// A fault of the platform, not of the request or the guest.
    Fault,
}

#[derive(Clone, Debug, PartialEq, Eq)]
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
        Self::new(Kind::Fault, causes(&error))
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
        let (kind, hint) = match &error {
            CommandError::NotFound => (Kind::NotFound, Some("`aenv list` shows them all")),
            CommandError::SnapshotGone => (Kind::NotFound, None),
            CommandError::VolumeGone(_) => (Kind::Invalid, None),
            CommandError::Paused => (Kind::Conflict, None),
            CommandError::Resize => (Kind::Invalid, Some(REBOOT)),
            CommandError::Stopping => (Kind::Stopping, None),
            CommandError::Unhealthy(_) => (Kind::Unresponsive, None),
            CommandError::Restore(error @ RestoreError::Incompatible { .. }) => {
                (restore_kind(error), Some(REBOOT))
            }
            CommandError::Restore(error) => (restore_kind(error), None),
            CommandError::Capture(CaptureError::Flush(AgentError::Silent(_))) => {
                (Kind::Unresponsive, None)
            }
            CommandError::Catalog(error) if error.is_full() => (Kind::Full, Some(NoRoom::HINT)),
            CommandError::Torn(_)
            | CommandError::Capture(_)
            | CommandError::Catalog(_)
            | CommandError::Crashed => (Kind::Fault, None),
        };
        Self { kind, message: causes(&error), hint: hint.map(str::to_owned) }
    }
}

impl From<PrepareError> for Refusal {
    fn from(error: PrepareError) -> Self {
        let kind = match &error {
            PrepareError::Capacity(error) => capacity_kind(error),
            PrepareError::Boot(error) => restore_kind(error),
            PrepareError::Gone => Kind::NotFound,
            PrepareError::Stopping => Kind::Stopping,
            PrepareError::Capture(_) | PrepareError::Catalog(_) => Kind::Fault,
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
