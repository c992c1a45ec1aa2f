//! What answers a guest on its gateway's address: the resolver, the proxy and the relay to mirrors.
//!
//! These need only the link's namespace, so they can run in another process than the link's owner.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_types::Time;
use aenv_types::disturbance::Disturbance;
use aenv_types::history::Refused;
use aenv_types::network::{Egress, GATEWAY_ADDRESS};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket, UdpSocket};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::authority::{Authority, AuthorityError};
use crate::bans::Bans;
use crate::dns::{self, Resolver, Upstream, system_resolvers};
use crate::mirrors::Mirrors;
use crate::namespace::Namespace;
use crate::notes::Notes;
use crate::policy::{InvalidEgress, Policy};
use crate::proxy::{self, Proxy, Tls};
use crate::relay::{self, Probes, Relay};

#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceConfig {
    /// As in [`Config`](crate::Config), like the next.
    pub open_ranges: Vec<IpNet>,
    pub mirrors: Mirrors,
    pub resolvers: Resolvers,
    /// From [`Authority::to_pem`]. It signs the certificates used for header injection.
    pub authority: String,
    /// In DER. Trusted, besides the system's, when injecting into HTTPS.
    pub upstream_roots: Vec<Vec<u8>>,
}

impl std::fmt::Debug for ServiceConfig {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("ServiceConfig").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolvers {
    pub(crate) servers: Vec<SocketAddr>,
    /// The operator has named them, and so expects them to answer. A host that has no network may
    /// list resolvers that never do.
    pub(crate) are_named: bool,
}

impl Resolvers {
    /// Those in `named`, or if it is empty those of `/etc/resolv.conf`.
    pub fn or_the_systems(named: Vec<SocketAddr>) -> io::Result<Self> {
        let are_named = !named.is_empty();
        Ok(Self { servers: if are_named { named } else { system_resolvers()? }, are_named })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    #[error(transparent)]
    Authority(#[from] AuthorityError),
    #[error("an upstream root certificate is unusable")]
    Root(#[from] rustls::Error),
    #[error("cannot make the client that probes the mirrors")]
    Probes(#[from] reqwest::Error),
    #[error(transparent)]
    Egress(#[from] InvalidEgress),
    #[error("cannot listen inside a sandbox's namespace")]
    Listen(#[from] io::Error),
}

/// What the services of all guests share.
#[derive(Debug)]
pub struct Services {
    bans: Bans,
    upstream: Arc<Upstream>,
    tls: Arc<Tls>,
    mirrors: Arc<Mirrors>,
    probes: Arc<Probes>,
}

/// The services of one guest. Dropping it ends them, and resets the connections that they carry.
#[derive(Debug)]
pub struct Serving {
    namespace: Arc<Namespace>,
    bans: Bans,
    policy: watch::Sender<Arc<Policy>>,
    notes: Notes,
    resolver: Arc<Resolver>,
    relay: Arc<Relay>,
    _task: AbortOnDropHandle<()>,
}

impl Services {
    /// Treats the namespace of the calling thread as the host.
    pub fn new(config: ServiceConfig) -> Result<Self, ServiceError> {
        let authority = Authority::from_pem("the authority for egress", &config.authority)?;
        let roots = config.upstream_roots.into_iter().map(Into::into).collect();
        Ok(Self {
            bans: Bans::new(&config.open_ranges),
            upstream: Arc::new(Upstream::new(Namespace::current()?, config.resolvers)),
            tls: Arc::new(Tls::new(authority, roots)?),
            probes: Arc::new(Probes::new(&config.mirrors)?),
            mirrors: Arc::new(config.mirrors),
        })
    }

    /// Serves the guest of the link that has `namespace`. Needs a runtime's context.
    pub fn serve(&self, namespace: OwnedFd, egress: &Egress) -> Result<Serving, ServiceError> {
        let namespace = Arc::new(Namespace::from(namespace));
        let policy = watch::Sender::new(Arc::new(Policy::new(egress, &self.bans)?));
        let has_mirrors = !self.mirrors.addresses().is_empty();
        let (dns_udp, dns_tcp, diverted, relayed) = namespace.enter(|| {
            let relayed = has_mirrors.then(|| listen(relay::PORT)).transpose()?;
            Ok((bind(dns::PORT)?, listen(dns::PORT)?, listen(proxy::PORT)?, relayed))
        })?;

        let (mirrors, notes) = (&self.mirrors, Notes::default());
        let resolver = Resolver::new(
            self.upstream.clone(),
            policy.subscribe(),
            mirrors.clone(),
            notes.clone(),
        );
        let relay =
            Relay::new(mirrors.clone(), self.probes.clone(), policy.subscribe(), notes.clone());
        let proxy = Proxy {
            namespace: namespace.clone(),
            policy: policy.subscribe(),
            resolver: resolver.clone(),
            tls: self.tls.clone(),
            notes: notes.clone(),
        };
        let resolving = resolver.clone().serve(dns_udp, dns_tcp);
        let relaying = relayed.map(|listener| relay.clone().serve(listener));
        let task = tokio::spawn(async move {
            let relaying = futures_util::future::OptionFuture::from(relaying);
            tokio::join!(resolving, proxy.serve(diverted), relaying);
        });
        let (bans, _task) = (self.bans.clone(), AbortOnDropHandle::new(task));
        Ok(Serving { namespace, bans, policy, notes, resolver, relay, _task })
    }
}

impl Serving {
    /// Replaces the policy, and resets the proxied connections that it forbids. The firewall's
    /// half is [`Link::set_egress`](crate::Link::set_egress).
    pub fn set_egress(&self, egress: &Egress) -> Result<(), InvalidEgress> {
        self.policy.send_replace(Arc::new(Policy::new(egress, &self.bans)?));
        Ok(())
    }

    /// Listens on the gateway's address. The guest may connect whatever its policy.
    ///
    /// Ports 53, 3128 and 3129 are taken. The listener holds the namespace, so drop it with the link.
    pub fn listen(&self, port: u16) -> io::Result<TcpListener> {
        self.namespace.enter(|| listen(port))
    }

    /// The names and connections that the policy has not let through.
    pub fn refused(&self) -> Vec<Refused> {
        self.notes.refused()
    }

    pub fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        self.notes.disturbances(since)
    }

    /// Probes the resolver and the mirrors that the guest has lately used. A guest may give up on
    /// one before the probe that its request set off has ended.
    pub fn probe(&self) -> impl Future<Output = ()> + Send + use<> {
        let (resolver, relay) = (self.resolver.clone(), self.relay.clone());
        async move {
            tokio::join!(resolver.probe_if_waiting(), relay.probe_those_in_use());
        }
    }
}

/// Listens on the gateway's address in this thread's namespace.
fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind((GATEWAY_ADDRESS, port).into())?;
    socket.listen(256)
}

fn bind(port: u16) -> io::Result<UdpSocket> {
    let socket = std::net::UdpSocket::bind((GATEWAY_ADDRESS, port))?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}
