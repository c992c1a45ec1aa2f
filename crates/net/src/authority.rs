//! A certificate authority, kept in a directory or by a cluster.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::CertifiedKey;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const AUTHORITY_DAYS: u32 = 20 * 365;
/// Apple's systems refuse a server certificate that is valid for more than 825 days.
const SERVER_DAYS: u32 = 800;

#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    #[error("{0:?} cannot name a certificate authority, as it cannot name a file")]
    Name(String),
    #[error("cannot read or write {0}")]
    File(PathBuf, #[source] io::Error),
    #[error("cannot make a certificate authority")]
    Create(#[source] rcgen::Error),
    #[error("{0} is damaged")]
    Damaged(PathBuf, #[source] Box<dyn Error + Send + Sync>),
}

#[derive(Debug, thiserror::Error)]
pub enum IssueError {
    #[error("a certificate needs at least one name")]
    NoName,
    #[error("cannot sign a certificate")]
    Sign(#[from] rcgen::Error),
    #[error("cannot load a new certificate's key")]
    Key(#[from] rustls::Error),
}

#[derive(Clone)]
pub struct Authority(Arc<Signer>);

struct Signer {
    pem: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Keeps the authority in `dir` as `NAME.crt` and, for its owner alone, `NAME.key`.
    pub fn load_or_create(dir: &Path, name: &str) -> Result<Authority, AuthorityError> {
        if name.is_empty() || name.contains(['/', '\0']) {
            return Err(AuthorityError::Name(name.to_owned()));
        }
        let (key_path, path) = (dir.join(format!("{name}.key")), dir.join(format!("{name}.crt")));
        fs::create_dir_all(dir).map_err(at(dir))?;
        let directory = File::open(dir).map_err(at(dir))?;
        if !fs::exists(&path).map_err(at(&path))? {
            // Two processes must not each write one half of the pair.
            let lock = File::create(dir.join(format!(".{name}.lock"))).map_err(at(dir))?;
            lock.lock().map_err(at(dir))?;
            if !fs::exists(&path).map_err(at(&path))? {
                let (key, certificate) = generate(name).map_err(AuthorityError::Create)?;
                // The certificate comes last, so that it never exists without its key.
                write(&directory, &key_path, &key, 0o600).map_err(at(&key_path))?;
                write(&directory, &path, &certificate, 0o644).map_err(at(&path))?;
            }
        }

        let key = fs::read_to_string(&key_path).map_err(at(&key_path))?;
        let key = KeyPair::from_pem(&key).map_err(damaged(&key_path))?;
        Self::of(key, fs::read_to_string(&path).map_err(at(&path))?, &path)
    }

    /// Makes the key and the certificate of a new authority, in PEM, for [`Self::from_pem`].
    pub fn propose(name: &str) -> Result<String, AuthorityError> {
        let (key, certificate) = generate(name).map_err(AuthorityError::Create)?;
        Ok(key + &certificate)
    }

    pub fn from_pem(name: &str, text: &str) -> Result<Authority, AuthorityError> {
        let (key, certificate) = text.split_at(text.find("-----BEGIN CERTIFICATE").unwrap_or(0));
        let place = Path::new(name);
        Self::of(KeyPair::from_pem(key).map_err(damaged(place))?, certificate.to_owned(), place)
    }

    fn of(key: KeyPair, pem: String, path: &Path) -> Result<Authority, AuthorityError> {
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).map_err(damaged(path))?;
        pair(der.clone(), &key).map_err(damaged(path))?;
        let issuer = Issuer::from_ca_cert_der(&der, key).map_err(damaged(path))?;
        Ok(Authority(Arc::new(Signer { pem, issuer })))
    }

    /// The authority's key and certificate, for [`Self::from_pem`].
    pub fn to_pem(&self) -> String {
        self.0.issuer.key().serialize_pem() + &self.0.pem
    }

    /// The authority's certificate, which a client must trust.
    pub fn certificate_pem(&self) -> &str {
        &self.0.pem
    }

    /// A server certificate, with a new key, for host names, wildcards and IP addresses.
    pub fn issue(&self, names: &[String]) -> Result<CertifiedKey, IssueError> {
        if names.is_empty() {
            return Err(IssueError::NoName);
        }
        // Clients go by the alternative names; a common name has room for only 64 characters.
        let mut params = params(names, "aenv server", SERVER_DAYS)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.0.issuer)?;
        Ok(pair(certificate.into(), &key)?)
    }

    /// A certificate and its key, in PEM, for either end of a connection. It lasts as long as the
    /// process that asks for it could.
    pub fn issue_mutual(&self, name: &str) -> Result<(String, String), IssueError> {
        let mut params = params(&[name.to_owned()], "aenv member", AUTHORITY_DAYS)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate()?;
        Ok((params.signed_by(&key, &self.0.issuer)?.pem(), key.serialize_pem()))
    }
}

impl std::fmt::Debug for Authority {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Authority").finish_non_exhaustive()
    }
}

/// Returns the key and the certificate, as PEM.
fn generate(name: &str) -> Result<(String, String), rcgen::Error> {
    // Trust stores look an issuer up by name, so two installations must not share one.
    let common_name = format!("aenv {name:.40} {}", aenv_types::random_hex::<4>());
    let mut params = params(&[], &common_name, AUTHORITY_DAYS)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = KeyPair::generate()?;
    Ok((key.serialize_pem(), params.self_signed(&key)?.pem()))
}

fn params(names: &[String], subject: &str, days: u32) -> Result<CertificateParams, rcgen::Error> {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let now = rcgen::date_time_ymd(1970, 1, 1) + elapsed;
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, subject);
    // A client's clock may be behind.
    params.not_before = now - DAY;
    params.not_after = now + DAY * days;
    Ok(params)
}

/// Joins a certificate and its key, and fails if they do not match.
fn pair(der: CertificateDer<'static>, key: &KeyPair) -> Result<CertifiedKey, rustls::Error> {
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    CertifiedKey::from_der(vec![der], key, &provider())
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn write(directory: &File, path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let partial = path.with_added_extension(aenv_types::random_hex::<4>());
    let mut file = File::options().write(true).create_new(true).mode(mode).open(&partial)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(partial, path)?;
    directory.sync_all()
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> AuthorityError {
    move |error| AuthorityError::File(path.to_owned(), error)
}

fn damaged<E: Error + Send + Sync + 'static>(path: &Path) -> impl FnOnce(E) -> AuthorityError {
    move |error| AuthorityError::Damaged(path.to_owned(), error.into())
}
