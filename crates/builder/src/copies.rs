//! Copying files from a snapshot into a running sandbox. A helper guest reads them, so nothing that
//! the source holds gets to run, and the host passes them on unread.

use std::sync::Arc;
use std::time::Duration;

use aenv_node::{AgentError, Host, InspectError, Inspector, Live};
use aenv_types::build::guest::Call;
use aenv_types::copy::{Copied, CopyPath, MOST_BYTES};
use aenv_types::{Kind, Refusable, SnapshotId, Team, now};
use tokio::time::{Instant, timeout_at};

use crate::build::calls::{fetch, import};
use crate::build::{ArchiveError, StepError};

const TIME_LIMIT: Duration = Duration::from_secs(1500);

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error(transparent)]
    Source(#[from] InspectError),
    #[error(transparent)]
    Read(StepError),
    /// Earlier paths of the call may have been replaced.
    #[error(transparent)]
    Write(StepError),
}

impl Refusable for CopyError {
    fn kind(&self) -> Kind {
        match self {
            Self::Source(error) => error.kind(),
            Self::Read(error) | Self::Write(error) => match error {
                StepError::BelowLink(_) => Kind::Invalid,
                StepError::Refused(_) | StepError::Archive(ArchiveError::TooLarge) => {
                    Kind::Unusable
                }
                StepError::Archive(error) => error.kind(),
                StepError::NoRoom(error) => error.kind(),
                StepError::Agent(error) => error.kind(),
                _ => Kind::Fault,
            },
        }
    }
}

/// Copies files from snapshots into sandboxes.
#[derive(Clone, Debug)]
pub struct Copier {
    pub(crate) host: Arc<Host>,
    pub(crate) inspector: Inspector,
}

impl Copier {
    /// Copies `paths` from the snapshot into the sandbox. It reads them all before it writes any.
    pub async fn copy(
        &self,
        team: &Team,
        from: &SnapshotId,
        to: &Live,
        paths: &[CopyPath],
    ) -> Result<Copied, CopyError> {
        self.host.snapshots.stores.check_room().map_err(|error| CopyError::Read(error.into()))?;
        let (disk, _hold) = self.inspector.settled_disk(team, from).await?;
        let helper = self.inspector.helper(team, &disk, Vec::new()).await?;
        let (mut copied, mut read, mut room) = (Copied::default(), Vec::new(), MOST_BYTES);
        let (scratch, deadline) = (&self.host.config.scratch, Instant::now() + TIME_LIMIT);
        let late = |_| Err(AgentError::Silent(TIME_LIMIT).into());
        for wanted in paths {
            let exported = fetch(&helper, Call::Export(wanted.path.clone()), &mut room, scratch);
            match timeout_at(deadline, exported).await.unwrap_or_else(late) {
                Err(StepError::Missing(_)) => copied.missing.push(wanted.path.clone()),
                bundle => read.push((wanted.destination(), bundle.map_err(CopyError::Read)?)),
            }
        }
        drop(helper);
        for (destination, bundle) in read {
            let (began, imported) = (now(), import(&to.route, destination, bundle));
            let late = |_| Err(AgentError::Silent(TIME_LIMIT).into());
            match timeout_at(deadline, imported).await.unwrap_or_else(late) {
                Ok(dropped) => copied.dropped.extend(dropped),
                Err(StepError::Agent(error)) => {
                    let judged = to.judge(error, began).await;
                    return Err(CopyError::Write(judged.into()));
                }
                Err(error) => return Err(CopyError::Write(error)),
            }
        }
        Ok(copied)
    }
}
