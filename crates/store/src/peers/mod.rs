//! Reading from other nodes, so that a cluster reads each part of a blob from the store once.
//!
//! Each *stripe* of a blob, and its tail, has a *home*: the node that ranks highest for it. The home
//! reads the store, and the others read the home. A node asks only one that outranks it, so even
//! while nodes disagree on who is alive no request can come round to wait for itself.

mod dial;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_types::peers::{Call, Membership, Peer, Portion};
use aenv_types::{BlobId, NodeId};
use parking_lot::{Mutex, RwLock};
use sha2::{Digest, Sha256};

pub use self::dial::{CertificateError, Dialer, PeerError};
use crate::chunk::{BlobKey, field};
use crate::network::Network;

/// Chunks in a stripe. It is part of the protocol, as is [`rank`].
pub(crate) const STRIPE: u64 = 16;
/// How long a peer that was silent or wrong is passed over.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(crate) struct Peers {
    live: RwLock<Option<Arc<LivePeers>>>,
    shunned: Mutex<HashMap<NodeId, Instant>>,
}

#[derive(Debug)]
struct LivePeers {
    membership: Membership,
    dialer: Dialer,
    /// The other live nodes, each with its [`seed`].
    others: Vec<(u64, Peer)>,
}

/// Another node that is the home of a portion.
pub(crate) struct Home<'a> {
    peers: &'a Peers,
    dialer: Dialer,
    peer: Peer,
    call: Call,
}

fn seed(node: &NodeId) -> u64 {
    u64::from_le_bytes(field(&Sha256::digest(node.as_str()), 0))
}

/// SplitMix64's finaliser.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

/// Rendezvous hashing: a node that comes or goes moves only its own share of the stripes.
fn rank(blob: BlobKey, stripe: u64) -> impl Fn(u64) -> u64 {
    let item = mix(u64::from_le_bytes(field(&blob.0.to_le_bytes(), 0)) ^ mix(stripe));
    move |seed| mix(seed ^ item)
}

impl Peers {
    pub(crate) fn set(&self, own: Membership, live: Vec<Peer>) -> Result<(), CertificateError> {
        let known = self.live.read().clone().filter(|known| known.membership == own);
        let dialer = known.map_or_else(|| Dialer::new(&own), |known| Ok(known.dialer.clone()))?;
        let others = live.into_iter().filter(|peer| peer.id != own.node);
        let others = others.map(|peer| (seed(&peer.id), peer)).collect();
        *self.live.write() = Some(Arc::new(LivePeers { membership: own, dialer, others }));
        Ok(())
    }

    pub(crate) fn are_any(&self) -> bool {
        self.live.read().as_ref().is_some_and(|known| !known.others.is_empty())
    }

    /// Finds a portion's home. Returns `None` for this node, or for chunks of several stripes.
    pub(crate) fn home(&self, id: &BlobId, portion: Portion) -> Option<Home<'_>> {
        let known = self.live.read().clone()?;
        let stripe = match &portion {
            Portion::Tail => u64::MAX,
            Portion::Chunks(chunks) => {
                Some(chunks.start / STRIPE).filter(|stripe| chunks.end <= (stripe + 1) * STRIPE)?
            }
        };
        let (rank, mut shunned) = (rank(BlobKey::of(id), stripe), self.shunned.lock());
        shunned.retain(|_, since| since.elapsed() < SHUNNED_FOR);
        let own = rank(seed(&known.membership.node));
        let above = known.others.iter().filter(|(seed, _)| rank(*seed) > own);
        let willing = above.filter(|(_, peer)| !shunned.contains_key(&peer.id));
        let (_, peer) = willing.max_by_key(|(seed, _)| rank(*seed))?;
        let call = Call::Read(id.clone(), portion);
        Some(Home { peers: self, dialer: known.dialer.clone(), peer: peer.clone(), call })
    }
}

impl Home<'_> {
    /// What `check` makes of the portion's `length` bytes, or `None` if the store must be read.
    pub(crate) fn read<T>(
        self,
        network: &Network,
        limit: Duration,
        length: usize,
        check: impl FnOnce(Vec<u8>) -> Option<T>,
    ) -> Option<T> {
        let node = &self.peer.id;
        let call = self.dialer.call(&self.peer, &self.call, limit, length);
        let fault = match network.block_on(call).ok()? {
            Ok(bytes) => match Some(bytes).filter(|bytes| bytes.len() == length).and_then(check) {
                Some(checked) => {
                    network.from_peers.add(length);
                    return Some(checked);
                }
                None => "it sent wrong bytes".to_owned(),
            },
            // It may be the blob that is at fault, and the store will say so.
            Err(PeerError::Failed(reason)) => {
                tracing::debug!(%node, "a peer cannot give a part of a blob: {reason}");
                return None;
            }
            Err(error) => error.to_string(),
        };
        if self.peers.shunned.lock().insert(node.clone(), Instant::now()).is_none() {
            tracing::warn!(%node, "a peer is passed over for {SHUNNED_FOR:?}, as {fault}");
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_are_shared_out_evenly_and_in_the_same_way_by_every_version() {
        let seeds = ["a", "b", "c", "d"].map(|name| seed(&name.repeat(20).parse().unwrap()));
        let mut homes = [0; 4];
        for stripe in 0..4000 {
            let rank = rank(BlobKey(7), stripe);
            homes[(0..4).max_by_key(|&node| rank(seeds[node])).unwrap()] += 1;
        }
        assert_eq!(homes, [981, 1002, 975, 1042]);
    }
}
