//! The two TLS sessions of a connection that gets headers.

use std::io;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::sync::OnceCell;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::stream::Stream;
use crate::authority::{Authority, provider};
use crate::blocking;

const HTTP_1: &[u8] = b"http/1.1";

#[derive(Debug)]
pub struct Tls {
    authority: Authority,
    extra_roots: RootCertStore,
    /// Made at first use: most servers never inject a header, and need not read the system's roots.
    client: OnceCell<Arc<ClientConfig>>,
}

impl Tls {
    pub fn new(authority: Authority, roots: Vec<CertificateDer>) -> Result<Tls, rustls::Error> {
        let mut extra_roots = RootCertStore::empty();
        roots.into_iter().try_for_each(|root| extra_roots.add(root))?;
        Ok(Tls { authority, extra_roots, client: OnceCell::new() })
    }

    pub async fn accept(&self, guest: Stream, name: &str) -> io::Result<server::TlsStream<Stream>> {
        let key = self.authority.issue(&[name.to_owned()]).map_err(io::Error::other)?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        config.alpn_protocols = vec![HTTP_1.to_vec(), b"http/1.0".to_vec()];
        // No later connection has this configuration, so a ticket could never be used.
        config.send_tls13_tickets = 0;
        TlsAcceptor::from(Arc::new(config)).accept(guest).await
    }

    pub async fn connect(&self, to: Stream, name: &str) -> io::Result<client::TlsStream<Stream>> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let load = || {
            let roots = self.extra_roots.clone();
            blocking(move || client_config(roots))
        };
        let config = self.client.get_or_try_init(load).await.map_err(io::Error::other)?;
        TlsConnector::from(config.clone()).connect(name, to).await
    }
}

fn client_config(mut roots: RootCertStore) -> Result<Arc<ClientConfig>, rustls::Error> {
    let system = rustls_native_certs::load_native_certs();
    for error in system.errors {
        tracing::warn!(%error, "cannot read some of the system's root certificates");
    }
    roots.add_parsable_certificates(system.certs);
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1.to_vec()];
    // Every tenant shares this configuration, and a resumed session would tie them together.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}
