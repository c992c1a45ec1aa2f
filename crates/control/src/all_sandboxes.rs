//! Finding a sandbox by its id alone, before it is known who is calling.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_catalog::Catalog;
use aenv_node::{CommandError, Live, NewSandbox};
use aenv_types::sandbox::{Sandbox, Settings, State};
use aenv_types::{Blame, Refusal, SandboxId, Team, random_hex};
use parking_lot::Mutex;

use crate::Result;
use crate::signed_urls::SignedUrl;

/// How many sandboxes' teams are cached. A full cache is emptied.
const MOST_OWNERS: usize = 200_000;

/// How a guest's agent has refused a request about a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// It says that the key belongs to another command.
    KeyTaken,
    /// It says that no command has the key.
    KeyUnknown,
    Other,
}

pub(crate) fn with_new_tokens(mut settings: Settings) -> Settings {
    for token in [&mut settings.agent_token, &mut settings.ingress.token].into_iter().flatten() {
        *token = random_hex::<32>();
    }
    settings
}

/// The sandboxes of every team. Callers must check access themselves, as by a sandbox's own token.
#[derive(Clone, Debug)]
pub struct AllSandboxes {
    pub(crate) catalog: Catalog,
    pub(crate) node: aenv_node::Sandboxes,
    /// A sandbox never changes its team, so a resume need not wait for the catalog to say.
    pub(crate) owners: Arc<Mutex<HashMap<SandboxId, Team>>>,
}

impl AllSandboxes {
    pub(crate) async fn start(&self, new: NewSandbox) -> Result<Arc<Sandbox>> {
        let sandbox = self.node.create(new).await?;
        self.note_owner(&sandbox);
        Ok(sandbox)
    }

    /// Runs `work` on the sandbox that `id` names, and says in a refusal what could not be done to
    /// it. `team` is the caller's, if that is known.
    pub(crate) async fn on<T, E: Into<Refusal>, F: Future<Output = std::result::Result<T, E>>>(
        &self,
        id: &str,
        team: Option<&Team>,
        action: &str,
        work: impl FnOnce(SandboxId) -> F,
    ) -> Result<T> {
        let result = match id.parse() {
            Ok(id) => work(id).await.map_err(Into::into),
            Err(_) => Err(CommandError::NotFound.into()),
        };
        let refusal: Refusal = match result {
            Ok(done) => return Ok(done),
            Err(refusal) => refusal,
        };
        let refusal = Box::pin(crate::ends::explain(refusal, &self.catalog, id, team)).await;
        Err(refusal.cannot(format_args!("{action} sandbox {id}")))
    }

    pub async fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.on(id, None, "find", async |id| self.record(&id).await).await
    }

    pub(crate) async fn record(&self, id: &SandboxId) -> Result<Arc<Sandbox>> {
        if let Some(live) = self.node.live(id) {
            return Ok(live.sandbox);
        }
        let sandbox = self.catalog.sandboxes.get(id).await?;
        let sandbox = sandbox.filter(|sandbox| sandbox.state != State::Starting);
        Ok(sandbox.map(Arc::new).ok_or(CommandError::NotFound)?)
    }

    /// The way into a sandbox that is running, or that traffic may resume.
    pub async fn wake(&self, id: &str) -> Result<Live> {
        self.on(id, None, "reach", async |id| self.node.wake(&id).await).await
    }

    /// The way into a sandbox only if it is running.
    pub fn live(&self, id: &SandboxId) -> Option<Live> {
        self.node.live(id)
    }

    /// The running sandbox whose token signed the URL that has this query.
    pub fn signer(&self, query: &str, writes: bool) -> Option<SandboxId> {
        let signed = SignedUrl::parse(query)?;
        let is_signer = |token: &str| signed.is_by(token, writes);
        let has_signed =
            |sandbox: &Sandbox| sandbox.settings.agent_token.as_deref().is_some_and(is_signer);
        self.node.unpaused().into_iter().find(|it| has_signed(it)).map(|it| it.id.clone())
    }

    pub(crate) async fn owner(&self, id: &SandboxId) -> Result<Team> {
        if let Some(team) = self.owners.lock().get(id) {
            return Ok(team.clone());
        }
        let sandbox = self.record(id).await?;
        self.note_owner(&sandbox);
        Ok(sandbox.team.clone())
    }

    pub(crate) fn note_owner(&self, sandbox: &Sandbox) {
        let mut owners = self.owners.lock();
        if owners.len() >= MOST_OWNERS {
            owners.clear();
        }
        owners.insert(sandbox.id.clone(), sandbox.team.clone());
    }

    pub(crate) fn forget_owner(&self, id: &SandboxId) {
        self.owners.lock().remove(id);
    }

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
            || disturbances.iter().any(|it| it.kind == aenv_types::disturbance::Kind::ServerAway);
        let is_callers = match (denial, starts.last()) {
            (Denial::KeyTaken, _) => starts.len() > 1,
            (Denial::KeyUnknown, Some(start)) => sandbox.rolled_back_at > Some(*start),
            (Denial::KeyUnknown, None) => sandbox.rolled_back_at.is_some() || !may_be_unrecorded,
            (Denial::Other, _) => false,
        };
        Ok(if is_callers { Blame::Caller } else { Blame::Agent })
    }
}
