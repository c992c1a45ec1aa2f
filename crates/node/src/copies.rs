//! Copying files from a snapshot into a running sandbox. A helper guest reads them, so nothing that
//! the source holds gets to run, and the host passes them on unread.

use std::time::Duration;

use aenv_types::copy::{Copied, CopyPath, MOST_BYTES};
use aenv_types::{SnapshotId, Team};

use crate::build::StepError;
use crate::build::calls::{export, import};
use crate::{AgentError, InspectError, Node, Route};

const TIME_LIMIT: Duration = Duration::from_secs(1500);

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error(transparent)]
    Source(#[from] InspectError),
    #[error(transparent)]
    Transfer(#[from] StepError),
}

impl Node {
    /// Nothing is written until all has been read.
    pub async fn copy_paths(
        &self,
        team: &Team,
        from: &SnapshotId,
        to: &Route,
        paths: &[CopyPath],
    ) -> Result<Copied, CopyError> {
        self.parts.check_room().map_err(StepError::from)?;
        let (disk, _hold) = self.settled_disk(team, from).await?;
        let helper = self.helper(team, &disk, Vec::new()).await?;
        let transfer = async {
            let (mut copied, mut read, mut room) = (Copied::default(), Vec::new(), MOST_BYTES);
            for wanted in paths {
                match export(&helper, &wanted.path, &mut room, &self.parts.config.scratch).await {
                    Err(StepError::Missing(_)) => copied.missing.push(wanted.path.clone()),
                    bundle => read.push((wanted.destination(), bundle?)),
                }
            }
            drop(helper);
            for (destination, bundle) in read {
                import(to, destination, bundle).await?;
            }
            Ok::<_, StepError>(copied)
        };
        let copied = tokio::time::timeout(TIME_LIMIT, transfer).await;
        Ok(copied.map_err(|_| StepError::from(AgentError::Silent(TIME_LIMIT)))??)
    }
}
