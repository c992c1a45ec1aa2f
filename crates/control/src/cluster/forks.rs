//! Starting many sandboxes from one capture. In a cluster a large fork spreads over several nodes.

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::{Demand, Member};
use aenv_node::{NewSandbox, Origin};
use aenv_types::peers::{Call, Child};
use aenv_types::sandbox::Sandbox;
use futures_util::{StreamExt, stream};

use super::{Cluster, FRESH};
use crate::Result;
use crate::all_sandboxes::with_new_tokens;

/// Siblings on one node share their memory, and each further node must first fetch it.
const CHILDREN_TOGETHER: u32 = 8;
/// A child waits for room only so long, so it must not begin long before its turn.
const AT_ONCE: usize = 100;
const START_LIMIT: Duration = Duration::from_secs(600);

impl Cluster {
    /// Starts `count` copies of `child`, and gives the outcome of each.
    pub(crate) async fn start_many(&self, child: &Child, count: u32) -> Vec<Result<Arc<Sandbox>>> {
        let start = |(number, place): (usize, Option<Member>)| async move {
            let key = child.key.as_ref().map(|key| format!("{key} {number}"));
            let child = Child { key, ..child.clone() };
            let Some((member, fleet)) = place.zip(self.fleet.as_ref()) else {
                return self.start_child(child).await;
            };
            let call = Call::Start(child.into());
            let answer = fleet.ask(&member, &call, START_LIMIT).await;
            answer.unwrap_or_else(|error| Err(member.silent(&error)))
        };
        let places = self.places(child, count).await;
        stream::iter(places).enumerate().map(start).buffered(AT_ONCE).collect().await
    }

    /// Chooses a node for each child. `None` stands for this node.
    async fn places(&self, child: &Child, count: u32) -> Vec<Option<Member>> {
        let here = if self.node.is_closed() { 0 } else { count.min(CHILDREN_TOGETHER) };
        let mut places = vec![None; count as usize];
        let Some(fleet) = self.fleet.as_ref().filter(|_| here < count) else { return places };
        // Without the database no child starts anywhere, and each then says so.
        let _ = fleet.read(FRESH).await;
        let demand = Demand::of(&child.manifest, true);
        for (n, group) in places[here as usize..].chunks_mut(CHILDREN_TOGETHER as usize).enumerate()
        {
            let but = self.catalog.node().filter(|_| n == 0 || here == 0);
            let member = fleet.place(&demand, CHILDREN_TOGETHER, but);
            group.fill(member.filter(|member| Some(&member.entry.id) != self.catalog.node()));
        }
        places
    }

    pub(super) async fn start_child(&self, child: Child) -> Result<Arc<Sandbox>> {
        let Child { team, template, alias, manifest, settings, lineage, key } = child;
        let new = NewSandbox {
            team,
            origin: Origin::Fork,
            template,
            alias,
            machine: manifest.machine,
            manifest: Arc::new(manifest),
            settings: with_new_tokens(settings),
            lineage,
            idempotency_key: key,
        };
        self.all.start(new).await
    }
}
