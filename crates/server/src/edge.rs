//! Where the server listens, and under what name.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use aenv_api::Tls;
use aenv_cli::failure::hinted;
use aenv_net::Authority;
use anyhow::{Result, bail};
use rustls::pki_types::DnsName;
use tokio::net::{TcpListener, TcpSocket};

/// The kernel caps it. A burst of new connections must wait here and not be dropped.
const BACKLOG: u32 = 65535;
const HTTPS_PORT: u16 = 443;

#[derive(Debug, clap::Args)]
#[group(id = "edge-args")]
pub struct Args {
    /// The address and port to listen on; a node has only its probes and metrics there
    #[arg(long, env = "AENV_LISTEN", default_value = "127.0.0.1:8000", value_name = "ADDR")]
    pub listen: SocketAddr,
    /// Serve HTTPS as `api.DOMAIN` and `*.DOMAIN`; add `:PORT` if clients use another than --listen's
    #[arg(long, env = "AENV_DOMAIN", value_parser = domain)]
    domain: Option<Domain>,
    /// The certificate chain for `*.DOMAIN` in PEM [default: one from the server's own authority]
    #[arg(long, value_name = "FILE", requires_all = ["domain", "tls_key"])]
    tls_cert: Option<PathBuf>,
    /// That certificate's key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    pub access: super::access::Args,
}

#[derive(Clone, Debug)]
struct Domain {
    name: String,
    port: Option<u16>,
}

fn domain(text: &str) -> Result<Domain> {
    let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
    let name = name.trim_end_matches('.').to_lowercase();
    let port =
        port.map(str::parse).transpose().ok().filter(|_| DnsName::try_from(name.as_str()).is_ok());
    let Some(port) = port else {
        bail!("give a domain such as sandbox.example.com, without a scheme")
    };
    Ok(Domain { name, port })
}

impl Args {
    pub fn bind(&self) -> Result<TcpListener> {
        let is_local = self.listen.ip().to_canonical().is_loopback();
        if !is_local && self.domain.is_none() && !self.access.allow_plain_http {
            let problem = format!("on {}, keys would cross the network in plain HTTP", self.listen);
            let hint = "give --domain for HTTPS, or --allow-plain-http if the network is trusted";
            return Err(hinted(problem, hint));
        }
        listen(self.listen, "--listen")
    }

    /// `own` gives the authority for a server that has been given no certificate.
    pub async fn tls(&self, own: impl AsyncFnOnce() -> Result<Authority>) -> Result<Option<Tls>> {
        let Some(domain) = &self.domain else { return Ok(None) };
        Ok(Some(match self.tls_cert.clone().zip(self.tls_key.clone()) {
            Some((certificate, key)) => Tls::from_files(certificate, key)?,
            None => Tls::from_authority(own().await?, &domain.name)?,
        }))
    }

    /// What SDKs are told to put after `{port}-{id}.`. Names under `localhost` never leave a machine.
    pub fn sandbox_domain(&self, bound: SocketAddr) -> String {
        match &self.domain {
            None => format!("localhost:{}", bound.port()),
            Some(Domain { name, port }) => match port.unwrap_or(bound.port()) {
                HTTPS_PORT => name.clone(),
                port => format!("{name}:{port}"),
            },
        }
    }
}

/// Listens on `address`. `flag` is the option that gave the address, for the error's hint.
pub fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bind = || {
        let (socket, address) = match address {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, address),
            // `[::]` means every address, of both families, and also on a kernel without IPv6.
            SocketAddr::V6(_) => match TcpSocket::new_v6() {
                Err(_) if address.ip().is_unspecified() => {
                    (TcpSocket::new_v4()?, (Ipv4Addr::UNSPECIFIED, address.port()).into())
                }
                made => (made?, address),
            },
        };
        if address.is_ipv6() {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => hinted(
            format!("cannot listen on {address}: the port is in use"),
            format!("choose another with {flag}"),
        ),
        _ => anyhow::Error::new(error).context(format!("cannot listen on {address}")),
    })
}

/// The plain URL by which this machine reaches `bound`.
pub fn local_url(mut bound: SocketAddr) -> String {
    if bound.ip().is_unspecified() {
        let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        bound.set_ip(if bound.is_ipv4() { v4 } else { v6 });
    }
    format!("http://{bound}")
}
