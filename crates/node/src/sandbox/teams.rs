//! Following changes to teams' policies and secrets that were made through other servers.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_types::{Team, causes};
use tokio_util::task::AbortOnDropHandle;

use crate::sandbox::Sandboxes;

const RETRY_AFTER: Duration = Duration::from_secs(2);

impl Sandboxes {
    pub(crate) fn follow_teams(&self) {
        let (sandboxes, mut changes) = (self.clone(), self.host.catalog().teams.changes());
        tokio::spawn(self.host.stopping.clone().run_until_cancelled_owned(async move {
            let mut enforcing = BTreeMap::new();
            loop {
                let roster = changes.borrow_and_update().clone();
                for (team, &revision) in &roster.team_revisions {
                    if enforcing.get(team).is_none_or(|(begun, _)| *begun != revision) {
                        // A task for each team, so that none waits for another's guests.
                        let task = tokio::spawn(sandboxes.clone().keep_enforcing(team.clone()));
                        enforcing.insert(team.clone(), (revision, AbortOnDropHandle::new(task)));
                    }
                }
                if changes.changed().await.is_err() {
                    return;
                }
            }
        }));
    }

    async fn keep_enforcing(self, team: Team) {
        while let Err(error) = self.enforce_outbound(&team).await {
            tracing::error!(%team, "cannot enforce its policy: {}", causes(&error));
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
}
