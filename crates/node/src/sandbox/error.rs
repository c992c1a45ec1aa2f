//! How a command to a sandbox fails.

use aenv_catalog::CatalogError;
use aenv_snapshots::{NoRoom, WaitError};
use aenv_types::{Kind, Refusable, SnapshotId};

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

impl Refusable for CommandError {
    fn kind(&self) -> Kind {
        match self {
            Self::NotFound | Self::SnapshotGone | Self::CheckpointGone => Kind::NotFound,
            Self::Paused | Self::InUse => Kind::Conflict,
            Self::Stopping | Self::Drained => Kind::Stopping,
            Self::Lapsed => Kind::Down,
            Self::VolumeGone(_) | Self::Resize | Self::OtherTree | Self::OtherSize => Kind::Invalid,
            Self::Torn(_) | Self::Crashed => Kind::Fault,
            Self::Unstored(error) => error.kind(),
            Self::Unhealthy(error) => error.kind(),
            Self::NoRoom(error) => error.kind(),
            Self::Settle(error) => error.kind(),
            Self::Restore(error) => error.kind(),
            Self::Capture(error) => error.kind(),
            Self::Catalog(error) => error.kind(),
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::NotFound => Some("`aenv list` shows them all".into()),
            Self::Restore(RestoreError::NoVolumes) => {
                Some("a snapshot that was taken with `memory: false` starts with volumes".into())
            }
            Self::Restore(RestoreError::Incompatible { saved, .. }) if !saved.runtime.is_vm() => {
                Some("its files are in that memory, so resume it on a host with that `runsc` and processor".into())
            }
            Self::Resize | Self::Restore(RestoreError::Incompatible { .. }) => {
                Some("connecting with `memory: false` boots its disk, without its processes".into())
            }
            Self::Unstored(error) => error.hint(),
            Self::NoRoom(error) => error.hint(),
            Self::Catalog(error) => error.hint(),
            _ => None,
        }
    }
}
