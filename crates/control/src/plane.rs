//! The server before anybody is known to be calling. Requests that bring a sandbox's or a volume's
//! own token end here, and all others go on to a [`Control`].

use std::collections::HashMap;
use std::sync::Arc;

use aenv_catalog::{Build, Catalog};
use aenv_cluster::Fleet;
use aenv_node::{CommandError, Live, NewSandbox, Node};
use aenv_types::access::{Caller, Need};
use aenv_types::sandbox::{Sandbox, State};
use aenv_types::{SandboxId, Team};
use parking_lot::Mutex;

use crate::busy::Busy;
use crate::flights::Flights;
use crate::{Control, ImagePolicy, Records, Refusal, Result, access};

/// Beyond this they are forgotten, and read again as they are needed.
const MOST_OWNERS: usize = 200_000;

#[derive(Clone, Debug)]
pub struct Plane {
    pub(crate) catalog: Catalog,
    pub(crate) node: Node,
    /// Absent on a single machine.
    pub(crate) fleet: Option<Fleet>,
    pub(crate) busy: Busy,
    pub(crate) image_policy: ImagePolicy,
    /// The pulls and checks of tags that creates on this node are waiting for.
    pub(crate) image_flights: Flights<Build>,
    /// A sandbox never changes its team, so a resume need not wait for the catalog to say.
    owners: Arc<Mutex<HashMap<SandboxId, Team>>>,
}

impl Plane {
    pub fn new(
        catalog: Catalog,
        node: Node,
        fleet: Option<Fleet>,
        image_policy: ImagePolicy,
    ) -> Self {
        Self {
            catalog,
            node,
            fleet,
            busy: Busy::default(),
            image_policy,
            image_flights: Flights::new(),
            owners: Arc::default(),
        }
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn bind(&self, caller: Caller, need: Need) -> Result<Control> {
        access::require(&caller, need)?;
        let records = Records { caller, catalog: self.catalog.clone() };
        Ok(Control { records, node: self.node.clone(), plane: self.clone() })
    }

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

    /// Whoever it belongs to.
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

    /// The sandboxes that their owners see as running.
    pub fn unpaused(&self) -> Vec<Arc<Sandbox>> {
        self.node.unpaused()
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
}
