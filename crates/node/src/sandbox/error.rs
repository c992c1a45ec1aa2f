//! How a command to a sandbox fails.

use aenv_catalog::CatalogError;
use aenv_types::SnapshotId;

use crate::storage::{NoRoom, WaitError};
use crate::{AgentError, CaptureError, InspectError, RestoreError};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("no such sandbox")]
    NotFound,
    #[error("it is paused")]
    Paused,
    #[error("the server is stopping")]
    Stopping,
    #[error("this node is drained")]
    Drained,
    #[error("its node has lost touch with the cluster")]
    Lapsed,
    #[error("it has a request open")]
    InUse,
    #[error("cannot store its capture")]
    Unstored(#[from] WaitError),
    #[error("its template was deleted")]
    SnapshotGone,
    #[error("the volume `{0}` was deleted")]
    VolumeGone(String),
    #[error("snapshot {0} is torn: the host went down before it was on the disk")]
    Torn(SnapshotId),
    #[error("its size can change only when it resumes without its memory")]
    Resize,
    #[error("the checkpoint is of another tree")]
    OtherTree,
    #[error("the checkpoint was taken in another size, and can only be forked")]
    OtherSize,
    #[error("the checkpoint was deleted")]
    CheckpointGone,
    #[error(transparent)]
    Unhealthy(AgentError),
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error(transparent)]
    Settle(InspectError),
    #[error(transparent)]
    Restore(#[from] RestoreError),
    #[error(transparent)]
    Capture(#[from] CaptureError),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("its task failed; the server's log says why")]
    Crashed,
}
