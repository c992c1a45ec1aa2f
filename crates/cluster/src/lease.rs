//! A node's lease, and why no sandbox is served from two places.
//!
//! Only a sandbox's owner can change its record, so a node that has lost one can neither start nor
//! capture it. That leaves a sandbox which is running, and has asked to be restored after a fault.
//! Its node ends it when the lease lapses, and another node takes it only once that is certain.
//!
//! A node that cannot renew does not know whether it is cut off or the database is down, and an
//! outage must end nothing. So it names *witnesses* in each renewal, and its lease also lasts for
//! as long as all of them say that they cannot renew either. A witness that has renewed without a
//! break for both their leases together cannot have said so. The silent node is then *fenced*.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, CatalogError, Enrolment, Renewal};
use aenv_store::Dialer;
use aenv_types::fleet::{NodeState, Report, Standing};
use aenv_types::peers::{Call, Peer};
use aenv_types::{NodeId, causes, random_hex};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

const WITNESSES: u32 = 2;
/// How many renewals one choice of witnesses is good for.
const CHOOSE_EVERY: i64 = 4;

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("the database did not answer in time")]
    Late,
    #[error("a node of another name is using a copy of this data directory")]
    Taken,
    #[error("the cluster has taken this node for dead")]
    Lost,
}

type Reporter = Arc<dyn Fn() -> Report + Send + Sync>;

#[derive(Clone)]
pub struct Lease(Arc<Inner>);

struct Inner {
    catalog: Catalog,
    dialer: Dialer,
    node: NodeId,
    length: Duration,
    /// A random id for this instance of the server.
    instance: String,
    /// The number of the last renewal. One is under way at a time.
    renewals: tokio::sync::Mutex<i64>,
    known: Mutex<Known>,
    standing: watch::Sender<Standing>,
    lost: CancellationToken,
}

struct Known {
    state: NodeState,
    reporter: Option<Reporter>,
    /// Every witness that the database may have, as a failed renewal may still have been made.
    witnesses: Vec<Peer>,
    /// The last renewal failed.
    is_cut_off: bool,
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lease").field("node", &self.0.node).finish_non_exhaustive()
    }
}

impl Lease {
    /// Takes the lease, and keeps renewing it. `catalog` should have a connection of its own.
    pub async fn take(
        catalog: Catalog,
        dialer: Dialer,
        enrolment: &Enrolment,
    ) -> Result<Self, LeaseError> {
        let (instance, began) = (random_hex::<8>(), Instant::now());
        if !catalog.nodes.enrol(enrolment, &instance).await? {
            return Err(LeaseError::Taken);
        }
        let (state, witnesses) = (NodeState::Starting, Vec::new());
        let standing = Standing { until: began + enrolment.lease, is_closed: false };
        let lease = Self(Arc::new(Inner {
            catalog,
            dialer,
            node: enrolment.id.clone(),
            length: enrolment.lease,
            instance,
            renewals: 0.into(),
            known: Mutex::new(Known { state, reporter: None, witnesses, is_cut_off: false }),
            standing: watch::Sender::new(standing),
            lost: CancellationToken::new(),
        }));
        let kept = lease.clone();
        tokio::spawn(lease.0.lost.clone().run_until_cancelled_owned(async move {
            tokio::join!(kept.renew_forever(), kept.be_upheld_forever())
        }));
        Ok(lease)
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.0.standing.subscribe()
    }

    /// Resolves once other nodes may have this one's sandboxes.
    pub async fn lost(&self) {
        self.0.lost.cancelled().await;
    }

    /// The answer to [`Call::Uphold`].
    pub fn upholds(&self, witness: &NodeId) -> bool {
        *witness == self.0.node && self.0.known.lock().is_cut_off
    }

    /// Marks the node as ready, so that gateways send it work.
    pub async fn open(
        &self,
        reporter: impl Fn() -> Report + Send + Sync + 'static,
    ) -> Result<(), LeaseError> {
        self.0.known.lock().reporter = Some(Arc::new(reporter));
        self.enter(NodeState::Ready).await
    }

    /// Records the node's new state. If this fails, the next renewal records it.
    pub async fn enter(&self, state: NodeState) -> Result<(), LeaseError> {
        self.0.known.lock().state = state;
        self.renew().await
    }

    pub async fn renew(&self) -> Result<(), LeaseError> {
        let mut number = self.0.renewals.lock().await;
        *number += 1;
        let renewed = timeout(self.0.length / 4, self.send_renewal(*number)).await;
        let renewed = renewed.unwrap_or(Err(LeaseError::Late));
        match renewed {
            Ok(()) => self.0.known.lock().is_cut_off = false,
            Err(LeaseError::Lost) => self.0.lost.cancel(),
            Err(_) => self.0.known.lock().is_cut_off = true,
        }
        renewed
    }

    async fn send_renewal(&self, number: i64) -> Result<(), LeaseError> {
        let Inner { catalog, node, known, .. } = &*self.0;
        let (mut witnesses, after_break) = {
            let known = known.lock();
            (known.witnesses.clone(), known.is_cut_off)
        };
        if witnesses.len() != WITNESSES as usize || number % CHOOSE_EVERY == 0 {
            witnesses = catalog.nodes.neighbours(node, WITNESSES).await?;
        }
        let (state, reporter) = {
            let mut known = known.lock();
            known.witnesses.retain(|earlier| !witnesses.contains(earlier));
            known.witnesses.extend(witnesses.iter().cloned());
            (known.state, known.reporter.clone())
        };
        let renewal = Renewal {
            instance: &self.0.instance,
            number,
            state,
            witnesses: witnesses.iter().map(|witness| witness.id.as_str()).collect(),
            after_break,
            report: reporter.map(|report| report()),
        };
        let sent = Instant::now();
        let is_drained = catalog.nodes.renew(node, renewal).await?.ok_or(LeaseError::Lost)?;
        known.lock().witnesses = witnesses;
        let is_closed = is_drained || state == NodeState::Leaving;
        self.0.standing.send_replace(Standing { until: sent + self.0.length, is_closed });
        Ok(())
    }

    async fn renew_forever(&self) {
        let mut failures = 0_u64;
        loop {
            sleep(self.0.length / if failures == 0 { 4 } else { 10 }).await;
            match self.renew().await {
                Ok(()) if failures > 0 => tracing::info!("the lease is renewed again"),
                Err(error) if failures == 0 => {
                    tracing::warn!("cannot renew the lease: {}", causes(&error));
                }
                _ => {}
            }
            failures = if self.0.known.lock().is_cut_off { failures + 1 } else { 0 };
        }
    }

    async fn be_upheld_forever(&self) {
        let Inner { dialer, known, length, standing, .. } = &*self.0;
        loop {
            sleep(*length / 10).await;
            let witnesses = {
                let known = known.lock();
                known.is_cut_off.then(|| known.witnesses.clone())
            };
            let (Some(witnesses), asked) = (witnesses, Instant::now()) else { continue };
            let ask = async |witness: Peer| {
                let call = Call::Uphold(witness.id.clone());
                dialer.ask(&witness, &call, *length / 4).await.unwrap_or(false)
            };
            if join_all(witnesses.into_iter().map(ask)).await.into_iter().all(|upholds| upholds) {
                // Once it has lapsed the node may be fenced, and only the database can say.
                standing.send_modify(|standing| {
                    if standing.until > Instant::now() {
                        standing.until = standing.until.max(asked + *length);
                    }
                });
            }
        }
    }
}
