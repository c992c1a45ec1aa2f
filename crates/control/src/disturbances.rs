//! Reading a sandbox's disturbances, and judging whose fault a command's failure is.

use aenv_types::disturbance::{Disturbance, Kind as Disturbed, Reported};
use aenv_types::sandbox::Sandbox;
use aenv_types::{Blame, Time};

use crate::{Control, Kind, Plane, Refusal, Result};

fn reported(all: Vec<Disturbance>, rolled_back_at: Option<Time>) -> Vec<Reported> {
    let report =
        |it: Disturbance| Reported { lasting: it.is_lasting(rolled_back_at), disturbance: it };
    all.into_iter().map(report).collect()
}

impl Control {
    /// Oldest first, also for a sandbox that has ended. With the key of a `command`, it gives only
    /// those that the command may have felt, which is all of them if its start is not on record.
    pub async fn disturbances(&self, id: &str, command: Option<&str>) -> Result<Vec<Reported>> {
        let mut all = match self.sandbox(id).await {
            Ok(sandbox) => {
                reported(self.node.disturbances(&sandbox).await?, sandbox.rolled_back_at)
            }
            Err(Refusal { kind: Kind::Ended(..), .. }) => {
                let ended = self.end_of(id).await?;
                reported(
                    self.catalog.disturbances.list(&ended.sandbox).await?,
                    ended.rolled_back_at,
                )
            }
            Err(refusal) => return Err(refusal),
        };
        if let Some(key) = command.filter(|_| !all.is_empty())
            && let Some(start) = self.report(id).await?.history.starts_of(key).pop()
        {
            all.retain(|it| it.lasting || it.disturbance.until >= start);
        }
        Ok(all)
    }
}

/// How a guest's agent has refused a request about a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// It says that the key belongs to another command.
    KeyTaken,
    /// It says that no command has the key.
    KeyUnknown,
    Other,
}

impl Plane {
    /// Root in a guest can make its agent say anything. So a refusal is the caller's fault only
    /// where the host's own record bears the agent out.
    pub async fn blame_for(&self, sandbox: &Sandbox, key: &str, denial: Denial) -> Result<Blame> {
        let disturbances = self.node.disturbances(sandbox).await?;
        if disturbances.iter().any(|it| it.is_lasting(sandbox.rolled_back_at)) {
            return Ok(Blame::Platform);
        }
        let history = self.node.journal(&sandbox.id, false).await?.history;
        let starts = history.starts_of(key);
        // A fork has its parent's commands, and a server that crashes loses its newest notes.
        let may_be_unrecorded = sandbox.lineage.tree.is_some()
            || history.dropped_commands > 0
            || disturbances.iter().any(|it| it.kind == Disturbed::ServerAway);
        let is_callers = match (denial, starts.last()) {
            (Denial::KeyTaken, _) => starts.len() > 1,
            (Denial::KeyUnknown, Some(start)) => sandbox.rolled_back_at > Some(*start),
            (Denial::KeyUnknown, None) => sandbox.rolled_back_at.is_some() || !may_be_unrecorded,
            (Denial::Other, _) => false,
        };
        Ok(if is_callers { Blame::Caller } else { Blame::Agent })
    }
}
