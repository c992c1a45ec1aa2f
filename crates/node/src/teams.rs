//! Following changes to teams' policies and secrets that were made through other servers.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_types::causes;

use crate::Node;

const RETRY_AFTER: Duration = Duration::from_secs(2);

impl Node {
    pub(crate) fn follow_teams(&self) {
        let (node, mut changes) = (self.clone(), self.parts.config.catalog.roster_changes());
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(async move {
            let mut enforced = BTreeMap::new();
            loop {
                let (roster, mut is_behind) = (changes.borrow_and_update().clone(), false);
                for (team, revision) in &roster.team_revisions {
                    if enforced.get(team) == Some(revision) {
                        continue;
                    }
                    match node.enforce_outbound(team).await {
                        Ok(()) => drop(enforced.insert(team.clone(), *revision)),
                        Err(error) => {
                            tracing::error!(%team, "cannot enforce its policy: {}", causes(&error));
                            is_behind = true;
                        }
                    }
                }
                if is_behind {
                    tokio::time::sleep(RETRY_AFTER).await;
                } else if changes.changed().await.is_err() {
                    return;
                }
            }
        }));
    }

    pub fn registries(&self) -> &aenv_image::Registries {
        &self.parts.config.registries
    }
}
