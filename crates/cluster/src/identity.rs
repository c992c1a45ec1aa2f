//! How the members of a cluster know each other. Its certificate authority is in the database, so
//! whoever can read that is a member, and an operator has no certificates to hand out.

use std::error::Error;
use std::sync::Arc;

use aenv_catalog::{Catalog, CatalogError};
use aenv_net::Authority;
use aenv_store::Dialer;
use aenv_types::NodeId;
use aenv_types::peers::Membership;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

const NAME: &str = "member.aenv.invalid";

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("cannot use the cluster's certificate authority")]
    Certificate(#[source] Box<dyn Error + Send + Sync>),
}

fn unusable(error: impl Error + Send + Sync + 'static) -> IdentityError {
    IdentityError::Certificate(error.into())
}

/// Gives the cluster's certificate authority of this name. The first member to ask makes it.
pub async fn agreed_authority(catalog: &Catalog, name: &str) -> Result<Authority, IdentityError> {
    let (proposal, name) =
        (Authority::propose(name).map_err(unusable)?, format!("{name} authority"));
    Authority::from_pem(&name, &catalog.agreements.agree(&name, &proposal).await?).map_err(unusable)
}

/// One process's proof that it is a member.
#[derive(Clone, Debug)]
pub struct Identity {
    pub membership: Membership,
    pub dialer: Dialer,
    pub dialling: Arc<ClientConfig>,
    /// The TLS settings for a listener that accepts only members.
    pub listening: Arc<ServerConfig>,
}

impl Identity {
    pub async fn obtain(catalog: &Catalog) -> Result<Self, IdentityError> {
        let authority = agreed_authority(catalog, "cluster").await?;
        let (certificate, key) = authority.issue_mutual(NAME).map_err(unusable)?;
        let membership = Membership {
            node: catalog.node().cloned().unwrap_or_else(NodeId::random),
            authority: authority.certificate_pem().to_owned(),
            certificate,
            key,
            server_name: NAME.to_owned(),
        };
        Ok(Self {
            dialer: Dialer::new(&membership).map_err(unusable)?,
            dialling: Dialer::tls(&membership).map_err(unusable)?.into(),
            listening: listening(&membership).map_err(IdentityError::Certificate)?.into(),
            membership,
        })
    }
}

fn listening(membership: &Membership) -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(membership.authority.as_bytes())?)?;
    let members = WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
    let certificate = CertificateDer::from_pem_slice(membership.certificate.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(membership.key.as_bytes())?;
    Ok(ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(members.build()?)
        .with_single_cert(vec![certificate], key)?)
}
