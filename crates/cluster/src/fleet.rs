//! The nodes as one member last read them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, CatalogError};
use aenv_store::{Dialer, PeerError};
use aenv_types::fleet::{NodeEntry, NodeState};
use aenv_types::peers::{Call, Peer};
use aenv_types::{Kind, NodeId, Refusal};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

pub(crate) const READ_EVERY: Duration = Duration::from_secs(1);
/// Reads that lie further apart than this may have an outage between them.
const LONGEST_GAP: Duration = Duration::from_secs(3);

type Members = Arc<BTreeMap<NodeId, Member>>;

/// One node, as of the last read of the fleet.
#[derive(Clone, Debug)]
pub struct Member(Arc<Seen>);

#[derive(Debug)]
pub struct Seen {
    pub entry: NodeEntry,
    /// How many sandboxes were sent to it since its report.
    pub(crate) placed: AtomicU32,
    /// A connection to it has failed since its report.
    is_shunned: AtomicBool,
    /// For how long the database has answered, and shown no renewal of this node's.
    pub(crate) watched_silence: Duration,
    gone: CancellationToken,
}

impl std::ops::Deref for Member {
    type Target = Seen;

    fn deref(&self) -> &Seen {
        &self.0
    }
}

impl Member {
    /// The refusal for a call that the node did not answer, and may or may not have carried out.
    pub fn silent(&self, error: &PeerError) -> Refusal {
        let message = format!("cannot ask node {}: {error}", self.entry.name);
        Refusal::midway(Refusal::new(Kind::Down, message))
    }

    /// `gap` is the time since `earlier` was read.
    pub(crate) fn new(entry: NodeEntry, earlier: Option<&Self>, gap: Duration) -> Self {
        let same_instance = earlier.filter(|earlier| {
            entry.state.is_live() && earlier.is_live() && earlier.entry.address == entry.address
        });
        let same_report = same_instance.filter(|earlier| earlier.entry.renewals == entry.renewals);
        let watched = same_report.filter(|_| gap < LONGEST_GAP);
        let gone =
            same_instance.map_or_else(CancellationToken::new, |earlier| earlier.gone.clone());
        if !entry.state.is_live() {
            gone.cancel();
        }
        if let (Some(earlier), None) = (earlier, same_instance) {
            earlier.gone.cancel();
        }
        Self(Arc::new(Seen {
            placed: same_report.map_or(0, |it| it.placed.load(Ordering::Relaxed)).into(),
            is_shunned: same_report.is_some_and(|it| it.is_shunned.load(Ordering::Relaxed)).into(),
            watched_silence: watched.map_or(Duration::ZERO, |it| it.watched_silence + gap),
            gone,
            entry,
        }))
    }

    pub fn is_live(&self) -> bool {
        self.entry.state.is_live()
    }

    /// Whether it answers requests, as far as is known.
    pub fn is_serving(&self) -> bool {
        self.entry.state == NodeState::Ready
            && self.entry.silent_ms < self.entry.lease_ms
            && !self.is_shunned.load(Ordering::Relaxed)
    }

    /// Keeps new work away from the node until its next report.
    pub fn shun(&self) {
        self.is_shunned.store(true, Ordering::Relaxed);
    }

    /// Resolves once the node is dead or stopped. A machine that vanishes closes no connection.
    pub fn gone(&self) -> WaitForCancellationFutureOwned {
        self.gone.clone().cancelled_owned()
    }
}

/// All nodes of the cluster, and the means to call them.
#[derive(Clone, Debug)]
pub struct Fleet(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    catalog: Catalog,
    dialer: Dialer,
    members: Mutex<Members>,
    /// When the last read that succeeded began, and the connection for the next.
    reading: tokio::sync::Mutex<(Option<Instant>, Catalog)>,
}

impl Fleet {
    /// The fleet knows no node until [`Self::read`] is first called.
    pub fn new(catalog: Catalog, dialer: Dialer) -> Self {
        let reading = (None, catalog.with_own_connection()).into();
        Self(Arc::new(Inner { catalog, dialer, members: Mutex::default(), reading }))
    }

    pub fn catalog(&self) -> &Catalog {
        &self.0.catalog
    }

    pub fn members(&self) -> Members {
        self.0.members.lock().clone()
    }

    /// Reads the nodes again, unless that was done within `age`.
    pub async fn read(&self, age: Duration) -> Result<(), CatalogError> {
        let asked = Instant::now();
        let (read_at, catalog) = &mut *self.0.reading.lock().await;
        if read_at.is_some_and(|at| at + age > asked) {
            return Ok(());
        }
        let (began, entries) = (Instant::now(), catalog.nodes.list().await);
        let entries = entries.inspect_err(|_| *read_at = None)?;
        let gap = read_at.replace(began).filter(|_| began.elapsed() < LONGEST_GAP);
        let (gap, earlier) = (gap.map_or(Duration::MAX, |at| began - at), self.members());
        let seen = |entry: NodeEntry| {
            let id = entry.id.clone();
            let member = Member::new(entry, earlier.get(&id), gap);
            (id, member)
        };
        let members: Members = Arc::new(entries.into_iter().map(seen).collect());
        let forgotten = earlier.iter().filter(|(id, _)| !members.contains_key(id));
        forgotten.for_each(|(_, member)| member.gone.cancel());
        *self.0.members.lock() = members;
        Ok(())
    }

    /// Finds a node by its id or its name. If several have had the name, a live one comes first.
    pub fn named(&self, text: &str) -> Option<Member> {
        let members = self.members();
        let named =
            members.values().filter(|it| it.entry.name == text || it.entry.id.as_str() == text);
        named.min_by_key(|member| (!member.is_live(), member.entry.silent_ms)).cloned()
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        member: &Member,
        call: &Call,
        limit: Duration,
    ) -> Result<T, PeerError> {
        let peer = Peer { id: member.entry.id.clone(), address: member.entry.address.clone() };
        tokio::select! {
            biased;
            answer = self.0.dialer.ask(&peer, call, limit) => answer,
            () = member.gone() => Err(PeerError::Silent("it is down".into())),
        }
    }
}
