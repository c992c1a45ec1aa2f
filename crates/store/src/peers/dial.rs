//! Calling another node, over TLS in which each side proves that it is of the cluster.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::causes;
use aenv_types::peers::{CALL_PATH, Call, Membership, Peer, decode_answer};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

/// Under the time after which a node closes an idle connection.
const IDLE: Duration = Duration::from_secs(30);
const MOST_JSON_BYTES: usize = 64 << 20;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("cannot use this node's certificate")]
pub struct CertificateError(#[source] Box<dyn Error + Send + Sync>);

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    /// The peer sent nothing, or something that is not an answer.
    #[error("it does not answer: {0}")]
    Silent(String),
    #[error("{0}")]
    Failed(String),
}

/// A client of other nodes. Its connections belong to the runtime that first uses them.
#[derive(Clone, Debug)]
pub struct Dialer(reqwest::Client);

impl Dialer {
    pub fn new(membership: &Membership) -> Result<Self, CertificateError> {
        let client = tls(membership).and_then(|tls| {
            let builder = reqwest::Client::builder().tls_backend_preconfigured(tls).no_proxy();
            let builder = builder.redirect(reqwest::redirect::Policy::none());
            Ok(builder.connect_timeout(CONNECT_LIMIT).pool_idle_timeout(IDLE).build()?)
        });
        client.map(Self).map_err(CertificateError)
    }

    /// The TLS settings, for a caller that makes its own connections.
    pub fn tls(membership: &Membership) -> Result<ClientConfig, CertificateError> {
        tls(membership).map_err(CertificateError)
    }

    /// Makes a call whose answer is JSON.
    pub async fn ask<T: serde::de::DeserializeOwned>(
        &self,
        peer: &Peer,
        call: &Call,
        limit: Duration,
    ) -> Result<T, PeerError> {
        let answer = self.call(peer, call, limit, MOST_JSON_BYTES).await?;
        serde_json::from_slice(&answer).map_err(|error| PeerError::Failed(error.to_string()))
    }

    /// Makes a call that takes at most `limit`, for a result of at most `most` bytes.
    pub async fn call(
        &self,
        peer: &Peer,
        call: &Call,
        limit: Duration,
        most: usize,
    ) -> Result<Vec<u8>, PeerError> {
        let silent = |error: reqwest::Error| PeerError::Silent(causes(&error.without_url()));
        let request = self.0.post(format!("https://{}{CALL_PATH}", peer.address));
        let response = request.json(call).timeout(limit).send().await;
        let mut response = response.and_then(|sent| sent.error_for_status()).map_err(silent)?;
        let mut bytes = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(silent)? {
            // A failure's reason may be longer than a short result.
            if bytes.len() + piece.len() > most.saturating_add(1 << 16) {
                return Err(PeerError::Silent("it sent too much".into()));
            }
            bytes.extend_from_slice(&piece);
        }
        let nonsense = || PeerError::Silent("it sent nonsense".into());
        decode_answer(bytes).ok_or_else(nonsense)?.map_err(PeerError::Failed)
    }
}

fn tls(membership: &Membership) -> Result<ClientConfig, Box<dyn Error + Send + Sync>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(membership.authority.as_bytes())?)?;
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
    let verifier =
        OneName { verifier: verifier.build()?, name: membership.server_name.clone().try_into()? };
    let certificate = CertificateDer::from_pem_slice(membership.certificate.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(membership.key.as_bytes())?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(builder.with_client_auth_cert(vec![certificate], key)?)
}

/// The usual verification, but of the name that nodes have and not of the address that was dialled.
#[derive(Debug)]
struct OneName {
    verifier: Arc<WebPkiServerVerifier>,
    name: ServerName<'static>,
}

impl ServerCertVerifier for OneName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _dialled: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verifier.verify_server_cert(certificate, intermediates, &self.name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}
