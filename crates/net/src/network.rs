//! A server's share of the host's network, and its pool of links made ahead.

use std::collections::VecDeque;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::causes;
use aenv_types::network::Egress;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::bans::Bans;
use crate::blocking;
use crate::host::Host;
use crate::link::{EgressError, Link, Shared, TakeError};
use crate::mirrors::Mirrors;
use crate::namespace::Namespace;
use crate::policy::Policy;
use crate::slot::Slot;

/// Making a link takes CPU and kernel locks that the guest now starting needs.
const QUIET_AFTER_TAKE: Duration = Duration::from_millis(300);
/// Each teardown holds a thread, and queues for the kernel lock that starting a guest needs too.
const TEARDOWNS_AT_ONCE: usize = 4;
const RETRY: Duration = Duration::from_secs(1);
const FIREWALL_CHECK: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Config {
    /// A short name that is unique to the data directory, as several servers may share a host.
    pub instance: String,
    /// Private ranges and addresses of the host that guests may reach, if their own policy agrees.
    pub open_ranges: Vec<IpNet>,
    /// Further ranges that no sandbox may reach.
    pub closed_ranges: Vec<IpNet>,
    /// How many links to keep made ahead.
    pub spare: usize,
    /// The most bytes a second between a sandbox and the outside, in each direction.
    pub rate: Option<NonZeroU64>,
    pub mirrors: Mirrors,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the instance name {0:?} is not 1 to 64 letters, digits, `-` or `_`")]
    Instance(String),
    #[error("{0} cannot be opened: it is IPv6, loopback, multicast or the sandboxes' own range")]
    OpenRange(IpNet),
    #[error("cannot set up the host's firewall, which needs root and a kernel with nftables")]
    Host(#[source] io::Error),
}

#[derive(Clone, Debug)]
pub struct Network {
    shared: Arc<Shared>,
    pool: Arc<Pool>,
    _stop_filling: Arc<DropGuard>,
}

#[derive(Debug)]
struct Pool {
    size: usize,
    spares: Mutex<Spares>,
    taken: Notify,
}

#[derive(Debug)]
struct Spares {
    links: VecDeque<Link>,
    quiet_until: Instant,
}

impl Network {
    /// Treats the namespace of the calling thread as the host, and clears what a crashed server
    /// with the same [`Config::instance`] left there.
    pub async fn start(config: Config) -> Result<Network, StartError> {
        let network = Network::take_over(config).await?;
        network.remove_leftovers().await.map_err(StartError::Host)?;
        Ok(network)
    }

    /// As [`Network::start`], but an earlier server's links work until adopted or removed.
    /// While there are any, not even a shutdown takes the host's rules away.
    pub async fn take_over(config: Config) -> Result<Network, StartError> {
        let Config { instance, open_ranges, closed_ranges, spare, rate, mirrors } = config;
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=64).contains(&instance.len()) || !instance.bytes().all(plain) {
            return Err(StartError::Instance(instance));
        }
        if let Some(range) = open_ranges.iter().find(|range| !Bans::can_open(**range)) {
            return Err(StartError::OpenRange(*range));
        }
        let namespace = Namespace::current().map_err(StartError::Host)?;
        let bans = Bans::of_host(&open_ranges, &closed_ranges).map_err(StartError::Host)?;
        let host = blocking(move || Host::prepare(namespace, &instance, bans));
        let host = Arc::new(host.await.map_err(StartError::Host)?);

        let teardowns = Arc::new(Semaphore::new(TEARDOWNS_AT_ONCE));
        let stopped = CancellationToken::new();
        let shared =
            Arc::new(Shared { host, mirrors, rate, teardowns, tasks: TaskTracker::new(), stopped });
        let spares = Mutex::new(Spares { links: VecDeque::new(), quiet_until: Instant::now() });
        let pool = Arc::new(Pool { size: spare, spares, taken: Notify::new() });
        let filling = shared.stopped.child_token();
        let (fill, repair) = (fill(shared.clone(), pool.clone()), repair(shared.host.clone()));
        shared.tasks.spawn(filling.clone().run_until_cancelled_owned(async {
            tokio::join!(fill, repair);
        }));
        Ok(Network { shared, pool, _stop_filling: Arc::new(filling.drop_guard()) })
    }

    /// Takes a link that no sandbox has had, with `egress` in force.
    pub async fn take(&self, egress: &Egress) -> Result<Link, TakeError> {
        let policy = (*egress != Egress::default())
            .then(|| Policy::new(egress, &self.shared.host.bans).map_err(EgressError::from))
            .transpose()?;
        if self.shared.stopped.is_cancelled() {
            return Err(TakeError::ShutDown);
        }
        let link = match self.pool.take() {
            Some(link) => link,
            None => create(&self.shared).await?,
        };
        if let Some(policy) = policy {
            link.enforce(policy, false).await?;
        }
        Ok(link)
    }

    /// Adopts the link that an earlier server left in `slot` and `namespace`, and applies `egress`.
    pub async fn adopt(
        &self,
        slot: u32,
        namespace: OwnedFd,
        egress: &Egress,
    ) -> Result<Link, TakeError> {
        let policy = Policy::new(egress, &self.shared.host.bans).map_err(EgressError::from)?;
        let shared = self.shared.clone();
        blocking(move || Link::adopt(&shared, Slot(slot), Namespace(namespace), policy)).await
    }

    /// Removes the links of an earlier server that have not been adopted.
    pub async fn remove_leftovers(&self) -> io::Result<()> {
        let host = self.shared.host.clone();
        blocking(move || host.remove_leftovers()).await
    }

    /// Tears down every link, also those still held, and leaves the host as it was.
    pub async fn shutdown(&self) {
        self.shared.stopped.cancel();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
        self.pool.spares.lock().links.clear();
        let host = self.shared.host.clone();
        blocking(move || host.restore()).await;
    }
}

impl Pool {
    fn take(&self) -> Option<Link> {
        let mut spares = self.spares.lock();
        spares.quiet_until = Instant::now() + QUIET_AFTER_TAKE;
        self.taken.notify_one();
        spares.links.pop_front()
    }

    /// Returns when it is time to make a link.
    async fn wants_one(&self) {
        loop {
            let (count, quiet_until) = {
                let spares = self.spares.lock();
                (spares.links.len(), spares.quiet_until)
            };
            let short = count < self.size;
            if short && (count == 0 || quiet_until <= Instant::now()) {
                return;
            }
            tokio::select! {
                () = self.taken.notified() => {}
                () = sleep_until(quiet_until), if short => {}
            }
        }
    }
}

async fn create(shared: &Arc<Shared>) -> Result<Link, TakeError> {
    // Counted before the check, so that a shutdown either waits for this link or prevents it.
    let pending = shared.tasks.token();
    if shared.stopped.is_cancelled() {
        return Err(TakeError::ShutDown);
    }
    let shared = shared.clone();
    blocking(move || {
        let _pending = pending;
        Link::create(&shared)
    })
    .await
}

async fn fill(shared: Arc<Shared>, pool: Arc<Pool>) {
    loop {
        pool.wants_one().await;
        match create(&shared).await {
            Ok(link) => pool.spares.lock().links.push_back(link),
            Err(TakeError::ShutDown) => return,
            Err(error) => {
                tracing::warn!("cannot make a spare link: {}", causes(&error));
                sleep(RETRY).await;
            }
        }
    }
}

/// Puts our rules back whenever a reload of the host's firewall has flushed them with the rest.
/// It also keeps the host's addresses current, for the sandboxes' own rules to close meanwhile.
async fn repair(host: Arc<Host>) {
    loop {
        sleep(FIREWALL_CHECK).await;
        let host = host.clone();
        if let Err(error) = blocking(move || host.repair().and(host.read_addresses())).await {
            tracing::warn!(%error, "cannot check the host's firewall");
            sleep(RETRY).await;
        }
    }
}
