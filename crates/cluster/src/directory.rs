//! Which node has a sandbox. What is remembered may be out of date: a node refuses a sandbox that
//! is not its own, and is then asked for again.

use std::time::Duration;

use aenv_catalog::CatalogError;
use aenv_types::peers::Call;
use aenv_types::sandbox::Sandbox;
use aenv_types::{NodeId, SandboxId};
use futures_util::{StreamExt, stream};
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{Fleet, Member};

const MOST_REMEMBERED: usize = 1_000_000;
/// Anybody can start a search, and each calls every node.
const SEARCHES_AT_ONCE: usize = 4;
const NODES_AT_ONCE: usize = 64;
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Location {
    On(Member),
    /// Its node is dead or stopped.
    Stranded(Member, Box<Sandbox>),
    /// A gateway is recording its end.
    Ending,
    Nowhere,
}

#[derive(Debug)]
pub struct Directory {
    fleet: Fleet,
    owners: Mutex<LruCache<SandboxId, NodeId>>,
    searches: Semaphore,
}

impl Directory {
    pub fn new(fleet: Fleet) -> Self {
        let owners = Mutex::new(LruCache::new(MOST_REMEMBERED));
        Self { fleet, owners, searches: Semaphore::new(SEARCHES_AT_ONCE) }
    }

    pub fn forget(&self, id: &SandboxId) {
        self.owners.lock().remove(id);
    }

    pub fn remember(&self, id: SandboxId, node: NodeId) {
        self.owners.lock().insert(id, node);
    }

    fn remembered(&self, id: &SandboxId) -> Option<Member> {
        let owner = self.owners.lock().get(id)?.clone();
        self.fleet.members().get(&owner).filter(|member| member.is_live()).cloned()
    }

    /// While the database is down, the nodes themselves are asked.
    pub async fn find(&self, id: &SandboxId) -> Result<Location, CatalogError> {
        if let Some(member) = self.remembered(id) {
            return Ok(Location::On(member));
        }
        match self.look_up(id).await {
            Err(error) if error.is_unreachable() => {
                let found = self.search(&Call::Find(id.clone())).await;
                found.map(|(_, member)| Location::On(member)).ok_or(error)
            }
            place => place,
        }
    }

    async fn look_up(&self, id: &SandboxId) -> Result<Location, CatalogError> {
        let (sandbox, owner) = match self.fleet.catalog().owners.of(id).await? {
            Some((sandbox, Some(owner))) => (sandbox, owner),
            Some((_, None)) => return Ok(Location::Ending),
            None => return Ok(Location::Nowhere),
        };
        if !self.fleet.members().get(&owner).is_some_and(Member::is_live) {
            self.fleet.read(Duration::from_millis(200)).await?;
        }
        Ok(match self.fleet.members().get(&owner).cloned() {
            Some(member) if member.is_live() => {
                self.remember(sandbox.id, owner);
                Location::On(member)
            }
            Some(member) => Location::Stranded(member, sandbox.into()),
            None => Location::Ending,
        })
    }

    /// The first sandbox that a node answers `call` with, and that node.
    pub async fn search(&self, call: &Call) -> Option<(SandboxId, Member)> {
        let _permit = self.searches.acquire().await.ok()?;
        let live = Vec::from_iter(self.fleet.members().values().filter(|it| it.is_live()).cloned());
        let ask = |member: Member| async move {
            let found: Option<SandboxId> =
                self.fleet.ask(&member, call, ANSWER_LIMIT).await.ok()?;
            Some((found?, member))
        };
        let answers = stream::iter(live).map(ask).buffer_unordered(NODES_AT_ONCE);
        let (id, member) = answers.filter_map(std::future::ready).next().await?;
        self.remember(id.clone(), member.entry.id.clone());
        Some((id, member))
    }
}
