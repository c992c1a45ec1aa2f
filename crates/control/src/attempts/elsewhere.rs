//! Builds that another node of the cluster is running. Their records are all that nodes share.

use std::time::Duration;

use aenv_catalog::Attempt;
use aenv_types::build::State;
use aenv_types::{BuildId, now};

use super::{Attempts, PATIENCE, failure};
use crate::Result;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const BUILDER_LOOKS_EVERY: Duration = Duration::from_secs(1);

/// A build's node has this lock from before the build is recorded as under way until after its end is.
pub(crate) fn lock_key(build: &BuildId) -> String {
    format!("build {build}")
}

impl Attempts {
    pub(crate) fn is_elsewhere(&self, attempt: &Attempt) -> bool {
        self.catalog.node().is_some()
            && attempt.state == State::Building
            && attempt.server.as_deref() != Some(self.builds.server_id())
    }

    /// The record, after failing it if its builder has gone. `None` if it has been deleted.
    pub(crate) async fn settled(&self, attempt: Attempt) -> Result<Option<Attempt>> {
        if !self.is_elsewhere(&attempt)
            || self.catalog.locks.is_taken(&lock_key(&attempt.id)).await?
        {
            return Ok(Some(attempt));
        }
        self.fail(&attempt, "its node stopped during the build").await?;
        Ok(self.catalog.attempts.get(&attempt.id).await?)
    }

    /// Records the build as failed, unless its record has changed since it was read.
    pub(crate) async fn fail(&self, attempt: &Attempt, why: &str) -> Result<()> {
        let failed =
            Attempt { state: State::Failed(failure(why)), updated_at: now(), ..attempt.clone() };
        self.catalog.attempts.update(attempt, &failed).await?;
        Ok(())
    }

    /// Waits a while for the build to end, or for its log to have the line `awaited`.
    pub(crate) async fn look_for_news(&self, build: &BuildId, awaited: Option<u32>) {
        let looking = async {
            while self.catalog.locks.is_taken(&lock_key(build)).await? {
                if let Some(line) = awaited
                    && !self.catalog.attempts.log(build, line, 1).await?.is_empty()
                {
                    break;
                }
                tokio::time::sleep(LOOK_EVERY).await;
            }
            Result::Ok(())
        };
        // The caller reads the record next, and so meets any failure again.
        let _ = tokio::time::timeout(PATIENCE, looking).await;
    }

    /// Cancels this node's build once another has cancelled it, failed it or deleted its template.
    pub(crate) async fn obey_record(&self, attempt: &Attempt) -> std::convert::Infallible {
        while self.catalog.node().is_some() {
            tokio::time::sleep(BUILDER_LOOKS_EVERY).await;
            let recorded = self.catalog.attempts.get(&attempt.id).await;
            if recorded.is_ok_and(|recorded| recorded.as_ref() != Some(attempt)) {
                self.builds.cancel(&attempt.id);
            }
        }
        std::future::pending().await
    }
}
