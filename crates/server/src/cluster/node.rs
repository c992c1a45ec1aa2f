//! How a node joins a cluster and leaves it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use aenv_catalog::{Catalog, Enrolment};
use aenv_cli::data_dir::DataDir;
use aenv_cluster::{Identity, Lease};
use aenv_types::fleet::NodeState;
use aenv_types::{NodeId, causes};
use anyhow::{Context, Result, ensure};
use tokio::net::UdpSocket;

use super::Args;
use crate::storage;

const CONNECTIONS: u16 = 4;

pub fn name(text: &str) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    ensure!(
        (1..=253).contains(&text.len()) && text.chars().all(is_plain),
        "write letters, digits, `-`, `_` and `.`, as in a host's name"
    );
    Ok(text.to_owned())
}

pub fn address(text: &str) -> Result<String> {
    let is_named = |(host, port): (&str, &str)| name(host).is_ok() && port.parse::<u16>().is_ok();
    let is_sound = text.parse::<SocketAddr>().is_ok() || text.split_once(':').is_some_and(is_named);
    ensure!(is_sound, "write a host or an address, and a port");
    Ok(text.to_owned())
}

/// What an engine needs in order to be a node.
#[derive(Debug)]
pub struct Joining<'a> {
    pub args: &'a Args,
    pub bound: SocketAddr,
}

#[derive(Clone, Debug)]
pub struct Enrolled {
    pub identity: Identity,
    pub lease: Lease,
}

impl Joining<'_> {
    pub async fn connect(&self, data_dir: &DataDir) -> Result<(Catalog, Identity)> {
        let id = storage::load(&data_dir.node_id())?.unwrap_or_else(NodeId::random);
        storage::save(&data_dir.node_id(), &id)?;
        let catalog = self.args.connect(CONNECTIONS).await?.for_node(id);
        let identity = Identity::obtain(&catalog).await?;
        Ok((catalog, identity))
    }

    pub async fn enrol(&self, catalog: &Catalog, identity: Identity) -> Result<Enrolled> {
        let own = &self.args.node;
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let enrolment = Enrolment {
            id: identity.membership.node.clone(),
            name: own.node_name.clone().unwrap_or_else(host),
            address: match &own.advertise {
                Some(address) => address.clone(),
                None => {
                    self.own_address().await.context("cannot tell what to --advertise")?.to_string()
                }
            },
            lease: Duration::from_secs(own.lease.into()),
        };
        let lease = Lease::take(catalog.with_own_connection(), identity.dialer.clone(), &enrolment);
        let lease = lease.await.context("cannot join the cluster")?;
        tracing::info!("joining the cluster as {} at {}", enrolment.name, enrolment.address);
        Ok(Enrolled { identity, lease })
    }

    async fn own_address(&self) -> Result<SocketAddr> {
        if !self.bound.ip().is_unspecified() {
            return Ok(self.bound);
        }
        let socket = match self.bound {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
        };
        // This only chooses a route, and sends nothing.
        socket.connect(self.args.database()?.host_and_port()).await?;
        Ok((socket.local_addr()?.ip().to_canonical(), self.bound.port()).into())
    }
}

impl Enrolled {
    /// Lets other nodes have what is left of its sandboxes, without waiting for the lease to end.
    pub async fn resign(&self) {
        if let Err(error) = self.lease.enter(NodeState::Stopped).await {
            tracing::warn!("cannot give up the lease: {}", causes(&error));
        }
    }
}
