//! Calling the other nodes of a cluster about their snapshots.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_store::{CertificateError, Dialer};
use aenv_types::NodeId;
use aenv_types::peers::{Call, Peer};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use crate::error::{Failure, Result};
use crate::stores::Stores;

/// The age allowed of the node list for calls to all, and how often a called node is checked.
const FRESH: Duration = Duration::from_secs(1);
/// The age allowed of a node list that is only used to notice that a node has died.
const STALE: Duration = Duration::from_secs(5);
/// The limit of a call that takes as long as its work does. It also ends when its node dies.
pub(crate) const LONG: Duration = Duration::from_hours(24);
const NODES_AT_ONCE: usize = 64;

/// The other nodes, of which a single machine has none.
#[derive(Debug)]
pub(crate) struct Peers {
    stores: Arc<Stores>,
    dialer: Option<Dialer>,
    /// The live nodes, and when they were read.
    known: Mutex<Option<(Instant, Arc<[Peer]>)>>,
}

impl Peers {
    pub fn new(stores: Arc<Stores>) -> std::result::Result<Self, CertificateError> {
        let dialer = stores.config.membership.as_ref().map(Dialer::new).transpose()?;
        Ok(Self { stores, dialer, known: Mutex::default() })
    }

    /// The other live nodes, as of at most `age` ago. The daemon is told whenever they are read, as
    /// it may be a new one.
    pub async fn live(&self, age: Duration) -> Result<Arc<[Peer]>> {
        let Some(membership) = &self.stores.config.membership else { return Ok(Arc::default()) };
        // Those who wait here together share the next read.
        let (asked, mut known) = (Instant::now(), self.known.lock().await);
        if let Some((_, live)) = known.as_ref().filter(|(read, _)| *read + age > asked) {
            return Ok(Arc::clone(live));
        }
        let read = Instant::now();
        let live = self.stores.catalog.nodes.live_peers().await?.into_iter();
        let live: Arc<[_]> = live.filter(|peer| peer.id != membership.node).collect();
        self.stores.disks.set_peers(membership, &live).await?;
        *known = Some((read, Arc::clone(&live)));
        Ok(live)
    }

    async fn find(&self, node: &NodeId) -> Result<Peer> {
        // A node that has only just joined is in no older list.
        for age in [STALE, Duration::ZERO] {
            if let Some(peer) = self.live(age).await?.iter().find(|peer| peer.id == *node) {
                return Ok(peer.clone());
            }
        }
        Err(Failure::Away(node.clone()))
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        node: &NodeId,
        call: &Call,
        limit: Duration,
    ) -> Result<T> {
        let dialer = self.dialer.as_ref().ok_or_else(|| Failure::Away(node.clone()))?;
        let peer = self.find(node).await?;
        let dies = async {
            loop {
                tokio::time::sleep(FRESH).await;
                if let Err(away @ Failure::Away(_)) = self.find(node).await {
                    return away;
                }
            }
        };
        let answer = tokio::select! {
            answer = dialer.ask(&peer, call, limit) => answer,
            away = dies => return Err(away),
        };
        answer.map_err(|source| Failure::Peer { node: node.clone(), source })
    }

    /// What each other live node answers, in no order.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        call: &Call,
        limit: Duration,
    ) -> Result<Vec<(NodeId, Result<T>)>> {
        let nodes = Vec::from_iter(self.live(FRESH).await?.iter().map(|peer| peer.id.clone()));
        let ask = |node: NodeId| async move {
            let answer = self.ask(&node, call, limit).await;
            (node, answer)
        };
        Ok(stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await)
    }
}
