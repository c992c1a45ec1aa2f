//! Calling the other nodes of a cluster, and answering them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_store::{CertificateError, Dialer, PeerError};
use aenv_types::peers::{Membership, Peer, PeerCall, encode_answer};
use aenv_types::{MIB, NodeId, causes};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::depot::{Depot, Failure, Result};
use super::uploads::Urgency;
use crate::Node;

/// For calls to every node, and for noticing that the node which was called has died.
const FRESH: Duration = Duration::from_secs(1);
/// For a list that is only used to notice that a node has died.
pub(super) const STALE: Duration = Duration::from_secs(5);
/// For a call that takes as long as its work does. It also ends when its node dies.
pub(super) const LONG: Duration = Duration::from_hours(24);
const NODES_AT_ONCE: usize = 64;
const MOST_ANSWER_BYTES: u64 = 64 * MIB;

/// This node as one of a cluster.
#[derive(Debug)]
pub struct Fleet {
    membership: Membership,
    dialer: Dialer,
    live: Mutex<Option<(Instant, Arc<[Peer]>)>>,
}

impl Fleet {
    pub fn new(membership: Membership) -> std::result::Result<Self, CertificateError> {
        Ok(Self { dialer: Dialer::new(&membership)?, membership, live: Mutex::default() })
    }
}

impl Depot {
    pub fn is_clustered(&self) -> bool {
        self.config.fleet.is_some()
    }

    /// The other live nodes, as of at most `age` ago. The daemon is told whenever they are read, as
    /// it may be a new one.
    pub async fn peers(&self, age: Duration) -> Result<Arc<[Peer]>> {
        let Some(fleet) = &self.config.fleet else { return Ok(Arc::default()) };
        // Those who wait here together share the next read.
        let (asked, mut known) = (Instant::now(), fleet.live.lock().await);
        if let Some((_, live)) = known.as_ref().filter(|(read, _)| *read + age > asked) {
            return Ok(Arc::clone(live));
        }
        let read = Instant::now();
        let live = self.catalog.nodes.live_peers().await?.into_iter();
        let live: Arc<[_]> = live.filter(|peer| peer.id != fleet.membership.node).collect();
        self.disks.set_peers(&fleet.membership, &live).await?;
        *known = Some((read, Arc::clone(&live)));
        Ok(live)
    }

    async fn find(&self, node: &NodeId) -> Result<Peer> {
        // A node that has only just joined is in no older list.
        for age in [STALE, Duration::ZERO] {
            if let Some(peer) = self.peers(age).await?.iter().find(|peer| peer.id == *node) {
                return Ok(peer.clone());
            }
        }
        Err(Failure::Away(node.clone()))
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        node: &NodeId,
        call: &PeerCall,
        limit: Duration,
    ) -> Result<T> {
        let fleet = self.config.fleet.as_ref().ok_or_else(|| Failure::Away(node.clone()))?;
        let (peer, most) =
            (self.find(node).await?, MOST_ANSWER_BYTES.try_into().unwrap_or(usize::MAX));
        let dies = async {
            loop {
                tokio::time::sleep(FRESH).await;
                if let Err(away @ Failure::Away(_)) = self.find(node).await {
                    return away;
                }
            }
        };
        let answer = tokio::select! {
            answer = fleet.dialer.call(&peer, call, limit, most) => answer,
            away = dies => return Err(away),
        };
        let read = |bytes: Vec<u8>| {
            serde_json::from_slice(&bytes).map_err(|error| PeerError::Failed(error.to_string()))
        };
        answer.and_then(read).map_err(|source| Failure::Peer { node: node.clone(), source })
    }

    /// What each other live node answers, in no order.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        call: &PeerCall,
        limit: Duration,
    ) -> Result<Vec<(NodeId, Result<T>)>> {
        let nodes = Vec::from_iter(self.peers(FRESH).await?.iter().map(|peer| peer.id.clone()));
        let ask = |node: NodeId| async move {
            let answer = self.ask(&node, call, limit).await;
            (node, answer)
        };
        Ok(stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await)
    }
}

fn json(answer: impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&answer).map_err(std::io::Error::from)?)
}

impl Node {
    /// Answers a request to [`aenv_types::peers::PEER_PATH`], which must be from the cluster.
    pub async fn answer_peer(&self, request: &[u8]) -> Vec<u8> {
        let node = self.clone();
        let answer = match serde_json::from_slice(request) {
            // A task of its own, so that no upload is cut short because its caller has given up.
            Ok(call) => match tokio::spawn(async move { node.answer(call).await }).await {
                Ok(answer) => answer.map_err(|error| causes(&error)),
                Err(error) => Err(error.to_string()),
            },
            Err(error) => Err(format!("it does not know the call: {error}")),
        };
        encode_answer(answer)
    }

    async fn answer(&self, call: PeerCall) -> Result<Vec<u8>> {
        let depot = &self.parts.keeper.depot;
        match call {
            PeerCall::Read(blob, portion) => Ok(depot.disks.serve(blob, portion).await?),
            PeerCall::Raise(snapshot, level) => json(depot.raise_own(&snapshot, level).await?),
            PeerCall::Upload(blob) => json(depot.upload(&blob, Urgency::Awaited).await?),
            PeerCall::Usage => json(depot.own_usage().await?),
            PeerCall::Collect => json(self.collect_here().await?),
            PeerCall::Verify(blobs) => json(depot.verify(blobs).await?),
            PeerCall::Prefetch { snapshot, whole } => {
                let snapshot =
                    depot.catalog.snapshots.get(&snapshot).await?.ok_or(Failure::Gone)?;
                json(depot.prefetch(&snapshot.manifest, whole).await?)
            }
        }
    }
}
