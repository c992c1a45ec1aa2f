//! What answers a guest on its gateway's address: the resolver, the proxy and the relay to mirrors.
//!
//! These need only the link's namespace, so they can run in another process than the link's owner.

use std::io;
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
use crate::context::GuestContext;
use crate::dns::{self, Resolver, Resolvers, Upstream};
use crate::mirrors::Mirrors;
use crate::namespace::Namespace;
use crate::policy::{InvalidEgress, Policy};
use crate::proxy::{self, Proxy, Tls};
use crate::relay::{self, Probes, Relay};

#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceConfig {
    /// This and the next two must be the same as in the network's [`Config`](crate::Config).
    pub open_ranges: Vec<IpNet>,
    #[serde(default)]
    pub closed_ranges: Vec<IpNet>,
    pub mirrors: Mirrors,
    pub resolvers: Resolvers,
    /// The authority, from [`Authority::to_pem`], that signs the certificates for header injection.
    pub authority: String,
    /// Root certificates in DER that are trusted, besides the system's, when injecting into HTTPS.
    pub upstream_roots: Vec<Vec<u8>>,
}

impl std::fmt::Debug for ServiceConfig {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("ServiceConfig").finish_non_exhaustive()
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
    context: Arc<GuestContext>,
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
            bans: Bans::of_host(&config.open_ranges, &config.closed_ranges)?,
            upstream: Arc::new(Upstream::new(Namespace::current()?, config.resolvers)),
            tls: Arc::new(Tls::new(authority, roots)?),
            probes: Arc::new(Probes::new(&config.mirrors)?),
            mirrors: Arc::new(config.mirrors),
        })
    }

    /// Serves the guest of the link that has `namespace`. Needs a runtime's context.
    pub fn serve(&self, namespace: OwnedFd, egress: &Egress) -> Result<Serving, ServiceError> {
        let namespace = Arc::new(Namespace(namespace));
        let policy = watch::Sender::new(Arc::new(Policy::new(egress, &self.bans)?));
        let has_mirrors = !self.mirrors.addresses().is_empty();
        let (dns_udp, dns_tcp, diverted, relayed) = namespace.enter(|| {
            let relayed = has_mirrors.then(|| listen(relay::PORT)).transpose()?;
            Ok((bind(dns::PORT)?, listen(dns::PORT)?, listen(proxy::PORT)?, relayed))
        })?;

        let (mirrors, notes) = (self.mirrors.clone(), Default::default());
        let context = Arc::new(GuestContext { policy: policy.subscribe(), mirrors, notes });
        let resolver = Resolver::new(self.upstream.clone(), context.clone());
        let relay = Relay::new(self.probes.clone(), context.clone());
        let proxy = Proxy {
            namespace: namespace.clone(),
            context: context.clone(),
            resolver: resolver.clone(),
            tls: self.tls.clone(),
        };
        let resolving = resolver.clone().serve(dns_udp, dns_tcp);
        let relaying = relayed.map(|listener| relay.clone().serve(listener));
        let task = tokio::spawn(async move {
            let relaying = futures_util::future::OptionFuture::from(relaying);
            tokio::join!(resolving, proxy.serve(diverted), relaying);
        });
        let (bans, _task) = (self.bans.clone(), AbortOnDropHandle::new(task));
        Ok(Serving { namespace, bans, policy, context, resolver, relay, _task })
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
        self.context.refused()
    }

    pub fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        self.context.disturbances(since)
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
