//! The server's certificate: the operator's, or one from an authority of its own.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::Identity;
use aenv_net::Authority;
use aenv_types::causes;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: Cause },
    #[error("the certificate and the key cannot be used together")]
    Unusable(#[from] rustls::Error),
    #[error("cannot issue the server's certificate")]
    Issue(#[source] Cause),
}

#[derive(Debug)]
enum Origin {
    Files { certificate: PathBuf, key: PathBuf },
    Own { authority: Authority, names: Vec<String> },
}

impl Origin {
    fn load(&self) -> Result<Arc<CertifiedKey>, TlsError> {
        let unread = |path: &Path, source: Cause| TlsError::Read { path: path.to_owned(), source };
        Ok(Arc::new(match self {
            Self::Files { certificate, key } => {
                let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
                let chain: Vec<_> = chain.map_err(|error| unread(certificate, error.into()))?;
                if chain.is_empty() {
                    return Err(unread(certificate, "it holds no certificate in PEM".into()));
                }
                let key =
                    PrivateKeyDer::from_pem_file(key).map_err(|error| unread(key, error.into()))?;
                CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider())?
            }
            Self::Own { authority, names } => {
                authority.issue(names).map_err(|error| TlsError::Issue(error.into()))?
            }
        }))
    }

    /// Reading two small files is cheaper than knowing every way in which they get replaced.
    fn good_for(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Files { .. } => 1,
            Self::Own { .. } => 3600,
        })
    }
}

#[derive(Debug)]
struct Current {
    origin: Origin,
    loaded: Mutex<(Instant, Arc<CertifiedKey>)>,
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (at, certified) = &mut *self.loaded.lock();
        if at.elapsed() > self.origin.good_for() {
            *at = Instant::now();
            match self.origin.load() {
                Ok(fresh) => *certified = fresh,
                // One file of the two may be new and the other not yet.
                Err(error) => {
                    tracing::warn!("keeping the previous certificate: {}", causes(&error))
                }
            }
        }
        Some(Arc::clone(certified))
    }
}

#[derive(Clone, Debug)]
pub struct Tls {
    config: Arc<ServerConfig>,
    /// Clients must prove who they are, so not even loopback may speak plain HTTP.
    pub(crate) is_mutual: bool,
}

impl Tls {
    /// From files in PEM, which are read again when they change.
    pub fn from_files(certificate: PathBuf, key: PathBuf) -> Result<Self, TlsError> {
        Self::new(Origin::Files { certificate, key })
    }

    /// For `domain` and everything directly under it.
    pub fn from_authority(authority: Authority, domain: &str) -> Result<Self, TlsError> {
        Self::new(Origin::Own { authority, names: vec![domain.to_owned(), format!("*.{domain}")] })
    }

    fn new(origin: Origin) -> Result<Self, TlsError> {
        let current = Current { loaded: Mutex::new((Instant::now(), origin.load()?)), origin };
        let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(current));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self { config: Arc::new(config), is_mutual: false })
    }

    pub(crate) fn mutual(identity: &Identity) -> Self {
        Self { config: Arc::clone(&identity.listening), is_mutual: true }
    }

    pub(crate) async fn accept(self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        TlsAcceptor::from(self.config).accept(stream).await
    }
}
