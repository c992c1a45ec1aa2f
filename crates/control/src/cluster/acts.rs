//! Pausing and ending many sandboxes, on whichever nodes they are.

use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_cluster::Fleet;
use aenv_node::{CommandError, End, Keep, Sandboxes};
use aenv_types::peers::{Act, Call};
use aenv_types::runs::Swept;
use aenv_types::{Kind, Refusal, SandboxId};
use futures_util::{StreamExt, stream};

use super::{Cluster, FRESH};
use crate::Result;

const AT_ONCE: usize = 32;
const ANSWER_LIMIT: Duration = Duration::from_secs(600);

/// Pauses and ends sandboxes of any team. Callers must check access themselves.
#[derive(Clone, Debug)]
pub enum Actor {
    Alone(Catalog, Sandboxes),
    Cluster(Fleet),
}

fn end_for(act: Act) -> Option<End> {
    match act {
        Act::Pause => None,
        Act::Kill => Some(End::Killed),
        Act::Abandon => Some(End::Abandoned),
    }
}

pub(super) async fn act_here(node: &Sandboxes, id: &SandboxId, act: Act) -> Result<()> {
    match end_for(act) {
        Some(end) => node.end(id, end).await?,
        None => node.pause(id, Keep::Everything, false).await?,
    }
    Ok(())
}

impl Cluster {
    pub fn actor(&self) -> Actor {
        let alone = || Actor::Alone(self.catalog.clone(), self.node.clone());
        self.fleet.clone().map_or_else(alone, Actor::Cluster)
    }
}

impl Actor {
    pub(crate) fn catalog(&self) -> &Catalog {
        match self {
            Self::Alone(catalog, _) => catalog,
            Self::Cluster(fleet) => fleet.catalog(),
        }
    }

    /// Acts on each sandbox. One that is gone or paused already counts as neither done nor failed.
    pub(crate) async fn act_on_all(&self, ids: Vec<SandboxId>, act: Act) -> Swept {
        let one = |id| async move { (self.act(&id, act).await, id) };
        let (mut outcomes, mut swept) =
            (stream::iter(ids).map(one).buffer_unordered(AT_ONCE), Swept::default());
        while let Some((outcome, id)) = outcomes.next().await {
            match outcome {
                Ok(()) => swept.done += 1,
                Err(Refusal { kind: Kind::NotFound | Kind::Conflict, .. }) => {}
                Err(refusal) => drop(swept.failed.insert(id, refusal.message)),
            }
        }
        swept
    }

    async fn act(&self, id: &SandboxId, act: Act) -> Result<()> {
        let fleet = match self {
            Self::Alone(_, node) => return act_here(node, id, act).await,
            Self::Cluster(fleet) => fleet,
        };
        fleet.read(FRESH).await?;
        let (sandbox, owner) =
            fleet.catalog().owners.of(id).await?.ok_or(CommandError::NotFound)?;
        let owner = owner.and_then(|owner| fleet.members().get(&owner).cloned());
        let down = || Refusal::new(Kind::Down, "its node is down");
        match (owner.ok_or_else(down)?, end_for(act)) {
            (node, _) if node.is_live() => {
                let answer = fleet.ask(&node, &Call::Act(id.clone(), act), ANSWER_LIMIT).await;
                answer.unwrap_or_else(|error| Err(node.silent(&error)))
            }
            (node, Some(end)) if fleet.end(&node, &sandbox, &end).await? => Ok(()),
            _ => Err(down()),
        }
    }
}
