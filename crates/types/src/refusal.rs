//! A failure as a user is told of it: what failed, whose fault it was, and what to do.

use std::error::Error;
use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::causes;
use crate::end::Cause;

/// The header of a failed reply that says whose fault it was.
pub const BLAME_HEADER: &str = "aenv-fault";

/// Whose fault a failure is. A trainer scores the agent's, retries the platform's and mends its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Blame {
    /// The program that called the API.
    Caller,
    /// Whatever ran in the sandbox.
    Agent,
    Platform,
}

impl Blame {
    pub fn name(self) -> &'static str {
        match self {
            Self::Caller => "caller",
            Self::Agent => "agent",
            Self::Platform => "platform",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Invalid,
    /// The key's role does not allow it.
    Forbidden,
    /// The team has as many of these as it may, until it deletes some.
    OverQuota,
    NotFound,
    /// The sandbox is not found because it has ended.
    Ended(Cause, Blame),
    /// The request is sound, but not in the state that things are in.
    Conflict,
    /// The guest was being run and served, and yet its agent does not answer.
    Unresponsive,
    /// What ran in a sandbox has left files or a disk that cannot be used.
    Unusable,
    /// There is no room now. There may be later.
    Full,
    /// The team sends more requests than it may.
    TooFast,
    /// Another node or a later server can do it.
    Stopping,
    /// Another node has the sandbox.
    Elsewhere,
    /// The database or a node does not answer. It may later.
    Down,
    /// The store or a registry does not answer. It may later.
    Unavailable,
    /// Any other fault of the platform.
    Fault,
}

impl Kind {
    pub fn blame(self) -> Blame {
        match self {
            Self::Ended(_, blame) => blame,
            Self::Invalid | Self::Forbidden | Self::OverQuota | Self::NotFound | Self::Conflict => {
                Blame::Caller
            }
            Self::Unresponsive | Self::Unusable => Blame::Agent,
            Self::Full
            | Self::TooFast
            | Self::Stopping
            | Self::Elsewhere
            | Self::Down
            | Self::Unavailable
            | Self::Fault => Blame::Platform,
        }
    }
}

/// An error that can reach a user. It names its own kind, and one that wraps another asks that one.
pub trait Refusable: Error {
    fn kind(&self) -> Kind;

    /// What the user can do about it.
    fn hint(&self) -> Option<String> {
        None
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: Kind,
    pub message: String,
    pub hint: Option<String>,
    /// False promises that the request has changed nothing.
    pub may_have_acted: bool,
}

impl Refusal {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None, may_have_acted: kind == Kind::Fault }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    /// For an option of E2B's that aenv does not have. `instead` says what to do in its place.
    pub fn unsupported(option: &str, instead: &str) -> Self {
        Self::invalid(format!("`{option}` is not supported by aenv")).hint(instead)
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// For a failure that came when some or all of the request may already have been done.
    pub fn midway(error: impl Into<Self>) -> Self {
        Self { may_have_acted: true, ..error.into() }
    }

    /// Says what could not be done: "cannot {action}: {why}".
    pub fn cannot(self, action: impl fmt::Display) -> Self {
        Self { message: format!("cannot {action}: {}", self.message), ..self }
    }
}

impl<E: Refusable> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self { hint: error.hint(), ..Self::new(error.kind(), causes(&error)) }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl Error for Refusal {}

impl From<Refusal> for crate::build::Failure {
    fn from(Refusal { message, hint, .. }: Refusal) -> Self {
        Self { message, hint, step: None, output: Vec::new() }
    }
}
