//! What users do with sandboxes.

use std::sync::Arc;

use aenv_node::{Connected, End, Keep, Live, Resume, Scope};
use aenv_types::access::Need;
use aenv_types::e2b::NetworkUpdate;
use aenv_types::forward::{Call, Forward};
use aenv_types::sandbox::{Journal, Outbound, Sandbox};
use aenv_types::{Refusal, SandboxId, agent};
use tokio::sync::mpsc;

use crate::all_sandboxes::AllSandboxes;
use crate::{Result, limits};

subject! {
    /// The sandboxes of the caller's team.
    pub struct Sandboxes { node: aenv_node::Sandboxes, all: AllSandboxes }
}

impl Sandboxes {
    /// The only way from an id to a sandbox. Another team's is refused as if there were none.
    pub(crate) async fn on<T, E: Into<Refusal>, F: Future<Output = std::result::Result<T, E>>>(
        &self,
        id: &str,
        action: &str,
        work: impl FnOnce(SandboxId) -> F,
    ) -> Result<T> {
        let if_own = |id| async move {
            if self.all.owner(&id).await? != *self.team() {
                return Err(Refusal::from(aenv_node::CommandError::NotFound));
            }
            work(id).await.map_err(Into::into)
        };
        self.all.on(id, Some(self.team()), action, if_own).await
    }

    pub(crate) async fn check_outbound(&self, request: NetworkUpdate) -> Result<Outbound> {
        let outbound = crate::outbound::check(request)?;
        aenv_node::resolve_secrets(&self.catalog, self.team(), &outbound.egress).await?;
        Ok(outbound)
    }

    pub async fn connect(&self, id: &str, resume: Resume) -> Result<Connected> {
        limits::timeout(resume.timeout_seconds)?;
        self.on(id, "resume", async |id| self.node.connect(&id, resume).await).await
    }

    pub async fn pause(&self, id: &str, keep: Keep, healthy: bool) -> Result<()> {
        self.on(id, "pause", async |id| self.node.pause(&id, keep, healthy).await).await
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        let end =
            async |id| self.node.end(&id, End::Killed).await.map(|()| self.all.forget_owner(&id));
        self.on(id, "delete", end).await
    }

    pub async fn set_timeout(&self, id: &str, seconds: u32) -> Result<()> {
        limits::timeout(seconds)?;
        self.on(id, "set the timeout of", async |id| self.node.set_timeout(&id, seconds).await)
            .await
    }

    pub async fn set_retention(&self, id: &str, seconds: Option<u32>) -> Result<()> {
        limits::retention(seconds)?;
        self.on(id, "set the retention of", async |id| self.node.set_retention(&id, seconds).await)
            .await
    }

    pub async fn set_note(&self, id: &str, note: Option<String>) -> Result<()> {
        limits::note(note.as_deref())?;
        self.on(id, "set the note of", async |id| self.node.set_note(&id, note).await).await
    }

    /// Opens a reverse port forward for this node's sandboxes. It lasts as long as the receiver.
    pub async fn forward(&self, forward: Forward) -> Result<mpsc::Receiver<Call>> {
        let scope = match (forward.sandbox, forward.metadata.as_ref().map(|it| it.split_once('=')))
        {
            (None, Some(Some((key, value)))) => {
                Scope::Metadata { key: key.into(), value: value.into() }
            }
            (Some(id), None) => {
                let sandbox = self.sandbox(&id).await?;
                Scope::Sandbox { id: sandbox.id.clone(), tree: sandbox.tree().clone() }
            }
            _ => {
                return Err(Refusal::invalid(
                    "a forward has either `sandbox`, or KEY=VALUE as `metadata`",
                ));
            }
        };
        if [0, agent::PORT].contains(&forward.port) {
            return Err(Refusal::invalid(format!("port {} cannot be forwarded", forward.port)));
        }
        Ok(self.node.forward(self.team().clone(), scope, forward.port, forward.again).await)
    }

    pub async fn set_outbound(&self, id: &str, request: NetworkUpdate) -> Result<()> {
        let outbound = self.check_outbound(request).await?;
        self.on(id, "set the network of", async |id| self.node.set_outbound(&id, outbound).await)
            .await
    }

    /// With `usage`, a running sandbox is sampled from now on.
    pub async fn journal(&self, id: &str, usage: bool) -> Result<Journal> {
        let read = async |id| self.node.journal(&id, usage).await;
        let mut journal = self.on(id, "read the journal of", read).await?;
        // A command line may hold a secret, and a read-only key is shown no content.
        if !self.caller.may(Need::Use) {
            journal.log.retain(|entry| !entry.message.starts_with(Journal::COMMAND));
        }
        Ok(journal)
    }

    pub async fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.on(id, "find", async |id| self.all.record(&id).await).await
    }

    /// The way into a sandbox that is running, or that traffic may resume.
    pub async fn wake(&self, id: &str) -> Result<Live> {
        self.on(id, "reach", async |id| self.node.wake(&id).await).await
    }
}
