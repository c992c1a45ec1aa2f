//! Why a step failed.

use std::io;

use aenv_catalog::CatalogError;
use aenv_node::{AgentError, CaptureError, PrepareError, RestoreError};
use aenv_snapshots::NoRoom;
use aenv_types::build::Failure;
use aenv_types::{Refusable, causes};

use super::ArchiveError;
use crate::images::PullError;

pub(super) type Result<T> = std::result::Result<T, StepError>;

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error("the build was cancelled")]
    Cancelled,
    #[error("the server stopped during the build")]
    Stopping,
    #[error("it was still running after {0} hours")]
    TooLong(u64),
    /// The command failed. `how` says in what way, such as `exit code 3`.
    #[error("{how}")]
    Exit { how: String, output: Vec<String> },
    #[error("{0}")]
    UnknownUser(String),
    /// The agent refused a path or an owner, with this message.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Missing(String),
    /// The destination of a copy lies below a link.
    #[error("{0}")]
    BelowLink(String),
    #[error("the template was deleted")]
    Gone,
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error(transparent)]
    Pull(#[from] PullError),
    #[error("cannot boot a guest for it")]
    Boot(#[from] RestoreError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Capture(#[from] CaptureError),
    #[error(transparent)]
    Prepare(#[from] PrepareError),
    #[error("cannot prepare the volume of cache mounts")]
    Caches(#[source] io::Error),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Storage(#[from] aenv_snapshots::Failure),
}

impl From<StepError> for Failure {
    fn from(error: StepError) -> Self {
        let message = causes(&error);
        let (hint, output) = match error {
            StepError::Exit { how, output } => {
                let hint = "a template with more memory gives its steps more too";
                (how.contains("out of memory").then(|| hint.to_owned()), output)
            }
            StepError::Pull(error) => (error.hint(), Vec::new()),
            StepError::NoRoom(error) => (error.hint(), Vec::new()),
            _ => (None, Vec::new()),
        };
        Self { message, hint, step: None, output }
    }
}
