//! One sandbox's network: its namespace, its tap and its firewall.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use aenv_types::history::Refused;
use aenv_types::network::Egress;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::dial::Dialer;
use crate::firewall::Firewall;
use crate::host::Host;
use crate::mirrors::Mirrors;
use crate::namespace::Namespace;
use crate::netlink::{Socket, route, sockets};
use crate::policy::{InvalidEgress, Policy};
use crate::ranges::Ranges;
use crate::slot::Slot;
use crate::veth::Veth;
use crate::{blocking, namespace, tap};

/// A new namespace copies its IPv4 settings from the machine's first, so none is taken on trust.
const SETTINGS: [(&str, &str); 6] = [
    ("ipv4/ip_forward", "1"),
    ("ipv4/conf/default/forwarding", "1"),
    ("ipv4/conf/all/accept_source_route", "0"),
    ("ipv4/conf/all/route_localnet", "0"),
    // Every refusal is answered, not only the first few.
    ("ipv4/icmp_ratemask", "0"),
    // A segment outside the window would count as invalid, and draw a reset.
    ("netfilter/nf_conntrack_tcp_be_liberal", "1"),
];
const LOOPBACK: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum TakeError {
    #[error("cannot make a network namespace")]
    Namespace(#[source] io::Error),
    #[error("cannot install a sandbox's firewall")]
    Firewall(#[source] io::Error),
    #[error("cannot make a sandbox's tap")]
    Tap(#[source] io::Error),
    #[error("cannot join a sandbox's namespace to the host")]
    Veth(#[source] io::Error),
    #[error("cannot limit a sandbox's bandwidth, which needs the kernel's sch_tbf")]
    Limit(#[source] io::Error),
    #[error(transparent)]
    Egress(#[from] EgressError),
    #[error("the network is shutting down")]
    ShutDown,
}

#[derive(Debug, thiserror::Error)]
pub enum EgressError {
    #[error(transparent)]
    Invalid(#[from] InvalidEgress),
    #[error("cannot change a sandbox's firewall")]
    Firewall(#[source] io::Error),
}

/// What every link needs of its network.
#[derive(Debug)]
pub(crate) struct Shared {
    pub host: Arc<Host>,
    pub mirrors: Mirrors,
    pub rate: Option<NonZeroU64>,
    pub teardowns: Arc<Semaphore>,
    pub tasks: TaskTracker,
    pub stopped: CancellationToken,
}

/// One sandbox's network. Dropping it tears the namespace down in the background.
#[derive(Debug)]
pub struct Link {
    namespace: Arc<Namespace>,
    slot: Slot,
    dialer: Dialer,
    firewall: Arc<Mutex<Firewall>>,
    shared: Arc<Shared>,
    _end: DropGuard,
}

impl Link {
    /// Makes a link with the default policy. Blocks, and needs a runtime's context.
    pub(crate) fn create(shared: &Arc<Shared>) -> Result<Link, TakeError> {
        let policy = Policy::open(&shared.host.bans);
        let namespace = Arc::new(Namespace::create().map_err(TakeError::Namespace)?);
        let install = || Firewall::install(&policy, shared.mirrors.addresses());
        let firewall = namespace.enter(install).map_err(TakeError::Firewall)?;
        let mut routing = namespace.enter(configure).map_err(TakeError::Namespace)?;
        let veth = Veth::new(&shared.host, &namespace, &mut routing).map_err(TakeError::Veth)?;
        if shared.rate.is_some() {
            veth.limit(&namespace, shared.rate).map_err(TakeError::Limit)?;
        }
        namespace.enter(|| tap::create(&mut routing, veth.slot.uid())).map_err(TakeError::Tap)?;
        Link::assemble(shared, namespace, veth, firewall)
    }

    /// Takes over a link whose server has gone. Forwarded connections go on. Blocks like `create`.
    pub(crate) fn adopt(
        shared: &Arc<Shared>,
        slot: Slot,
        namespace: Namespace,
        policy: Policy,
    ) -> Result<Link, TakeError> {
        let veth = Veth::adopt(&shared.host, slot).map_err(TakeError::Veth)?;
        veth.limit(&namespace, shared.rate).map_err(TakeError::Limit)?;
        // That server may have recorded a policy and not lived to apply it.
        let install = || Firewall::reinstall(&policy, shared.mirrors.addresses());
        let mut firewall = namespace.enter(install).map_err(TakeError::Firewall)?;
        cut(&mut firewall, &namespace, &policy);
        Link::assemble(shared, Arc::new(namespace), veth, firewall)
    }

    fn assemble(
        shared: &Arc<Shared>,
        namespace: Arc<Namespace>,
        veth: Veth,
        mut firewall: Firewall,
    ) -> Result<Link, TakeError> {
        let (changes, working) = namespace.enter(tap::changes).map_err(TakeError::Tap)?;
        let (working, tap_working) = watch::channel(working);
        let ended = shared.stopped.child_token();
        let dialer =
            Dialer { namespace: Arc::downgrade(&namespace), tap_working, ended: ended.clone() };
        let (slot, _end) = (veth.slot, ended.clone().drop_guard());
        let (teardowns, held_namespace) = (shared.teardowns.clone(), namespace.clone());
        let mut gained = shared.host.gained.subscribe();
        let addresses = gained.borrow_and_update().clone();
        if !addresses.is_empty() {
            firewall.close_host(&addresses).map_err(TakeError::Firewall)?;
        }
        let firewall = Arc::new(Mutex::new(firewall));
        let host = follow_host(gained, firewall.clone());
        shared.tasks.spawn(async move {
            let following = async { tokio::join!(tap::follow(changes, working), host) };
            ended.run_until_cancelled(following).await;
            ended.cancelled().await;
            let _permit = teardowns.acquire().await;
            blocking(move || tear_down(&held_namespace, veth)).await;
        });
        Ok(Link { namespace, slot, dialer, firewall, shared: shared.clone(), _end })
    }

    /// The namespace for the VMM to join. There root or [`Link::uid`] can open the tap by name.
    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    /// The link's number, which is unique among the live links of all servers on this host.
    pub fn slot(&self) -> u32 {
        self.slot.0
    }

    /// The user that the VMM runs as: it owns the tap, and no other live link has it.
    pub fn uid(&self) -> u32 {
        self.slot.uid()
    }

    pub fn dialer(&self) -> Dialer {
        self.dialer.clone()
    }

    /// Replaces the firewall's policy in one step, and cuts the connections that it forbids.
    pub async fn set_egress(&self, egress: &Egress) -> Result<(), EgressError> {
        self.enforce(Policy::new(egress, &self.shared.host.bans)?, true).await
    }

    /// As [`Link::set_egress`], and quicker, for a link that has no connections to cut.
    pub async fn set_first_egress(&self, egress: &Egress) -> Result<(), EgressError> {
        self.enforce(Policy::new(egress, &self.shared.host.bans)?, false).await
    }

    /// Lists the destinations that the firewall has refused, in no order.
    pub async fn refused(&self) -> Vec<Refused> {
        let firewall = self.firewall.clone();
        let noted = blocking(move || firewall.lock().refused()).await;
        let noted = noted.inspect_err(|error| tracing::warn!(%error, "cannot list refusals"));
        noted.unwrap_or_default()
    }

    /// Applies `policy`. The search for connections to cut is slow, and is skipped without a guest.
    pub(crate) async fn enforce(&self, policy: Policy, has_guest: bool) -> Result<(), EgressError> {
        let (namespace, firewall) = (self.namespace.clone(), self.firewall.clone());
        blocking(move || {
            let mut firewall = firewall.lock();
            firewall.apply(&policy).map_err(EgressError::Firewall)?;
            if has_guest {
                cut(&mut firewall, &namespace, &policy);
            }
            Ok(())
        })
        .await
    }
}

async fn follow_host(mut gained: watch::Receiver<Ranges>, firewall: Arc<Mutex<Firewall>>) {
    while gained.changed().await.is_ok() {
        let (addresses, firewall) = (gained.borrow_and_update().clone(), firewall.clone());
        if let Err(error) = blocking(move || firewall.lock().close_host(&addresses)).await {
            tracing::warn!(%error, "cannot add the host's new addresses to a sandbox's firewall");
        }
    }
}

fn cut(firewall: &mut Firewall, namespace: &Namespace, policy: &Policy) {
    if let Err(error) = firewall.cut(namespace, policy) {
        tracing::warn!(%error, "forbidden connections are blocked, but were not reset");
    }
}

/// Sets up this thread's new namespace, and returns a routing socket of it.
fn configure() -> io::Result<Socket> {
    namespace::disable_ipv6("default")?;
    SETTINGS.iter().try_for_each(|(name, value)| namespace::set(name, value))?;
    let mut routing = Socket::route()?;
    // A refusal of a local socket comes back this way.
    routing.execute(&[route::set_up(LOOPBACK, true)])?;
    Ok(routing)
}

fn tear_down(namespace: &Namespace, veth: Veth) {
    // A connection to a guest that is gone would hang, and hold the namespace for minutes.
    if let Err(error) = namespace.enter(sockets::abort_connections) {
        tracing::debug!(%error, "cannot abort a sandbox's connections");
    }
    drop(veth);
}
