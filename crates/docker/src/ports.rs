//! Published ports. They listen on this machine's loopback, and nowhere else.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use aenv_client::Sandbox;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::error::{Error, RETRY_AFTER, Result};

/// By the container's port, such as `80/tcp`.
pub type Bindings = BTreeMap<String, Vec<Binding>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Binding {
    host_ip: String,
    host_port: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Published {
    pub address: SocketAddr,
    pub port: u16,
}

/// An address has the port 0 where any free one will do.
pub fn wanted(bindings: &Bindings) -> Result<Vec<Published>> {
    let read = |(name, Binding { host_ip, host_port }): (&String, &Binding)| {
        let refused = |what| Error::unsupported(format!("publishing the port {name} {what}"));
        let port = name
            .trim_end_matches("/tcp")
            .parse()
            .map_err(|_| refused("by another protocol than TCP"))?;
        let host = if host_ip.is_empty() {
            Some(Ipv4Addr::LOCALHOST.into())
        } else {
            host_ip.parse().ok()
        };
        let host = host
            .filter(IpAddr::is_loopback)
            .ok_or_else(|| refused("on another address than a loopback one"))?;
        let number = if host_port.is_empty() { Ok(0) } else { host_port.parse() };
        Ok(Published {
            address: SocketAddr::new(host, number.map_err(|_| refused("on a range of ports"))?),
            port,
        })
    };
    bindings.iter().flat_map(|(name, all)| all.iter().map(move |it| (name, it))).map(read).collect()
}

pub fn bindings(published: &[Published]) -> Bindings {
    let mut bindings = Bindings::new();
    for Published { address, port } in published {
        let binding =
            Binding { host_ip: address.ip().to_string(), host_port: address.port().to_string() };
        bindings.entry(format!("{port}/tcp")).or_default().push(binding);
    }
    bindings
}

#[derive(Debug, Default)]
pub struct Listeners(Vec<(TcpListener, Published)>);

impl Listeners {
    pub async fn bind(wanted: &[Published]) -> Result<Self> {
        let mut all = Vec::new();
        for &Published { address, port } in wanted {
            let failed =
                |error| Error::fault(format!("cannot publish a port on {address}: {error}"));
            let listener = TcpListener::bind(address).await.map_err(failed)?;
            let address = listener.local_addr().map_err(failed)?;
            all.push((listener, Published { address, port }));
        }
        Ok(Self(all))
    }

    pub fn published(&self) -> Vec<Published> {
        self.0.iter().map(|(_, published)| *published).collect()
    }

    pub async fn serve(self, sandbox: &Sandbox) -> Infallible {
        let accept = async |(listener, Published { port, .. }): (TcpListener, Published)| {
            loop {
                let Ok((mut local, _)) = listener.accept().await else {
                    tokio::time::sleep(RETRY_AFTER).await;
                    continue;
                };
                let sandbox = sandbox.clone();
                // As under Docker, a connection to a port that nothing listens on is closed.
                tokio::spawn(async move {
                    let mut guest = sandbox.dial(port).await.ok()?;
                    local.set_nodelay(true).ok()?;
                    tokio::io::copy_bidirectional(&mut local, &mut guest).await.ok()
                });
            }
        };
        join_all(self.0.into_iter().map(accept)).await;
        std::future::pending().await
    }
}
