//! Why a registry did not give what was asked of it.

use std::time::Duration;

use aenv_types::causes;
use reqwest::StatusCode;

use crate::CredentialsError;

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error("`{0}` is not a registry's address")]
    Address(String),
    #[error("cannot set up TLS")]
    Client(#[source] reqwest::Error),
    #[error("cannot reach {host}")]
    Unreachable { host: String, source: reqwest::Error },
    #[error("the transfer from {host} broke off")]
    Interrupted { host: String, source: reqwest::Error },
    #[error("{host} does not answer in time")]
    Silent { host: String },
    #[error("the registry points to {host} over plain HTTP")]
    PlainHttp { host: String },
    #[error("the registry points to {host}, which this server may not use")]
    NotAllowed { host: String },
    #[error("{registry} has no {name}")]
    NotFound { registry: String, name: String },
    #[error(
        "{registry} denies {} access to {repository}, or has no such image{}",
        who(user, "anonymous"),
        quote(said)
    )]
    Denied {
        registry: Box<str>,
        repository: Box<str>,
        user: Option<Box<str>>,
        said: Option<String>,
    },
    #[error(
        "{registry} does not let {} push to {repository}{}",
        who(user, "anonymous users"),
        quote(said)
    )]
    ReadOnly {
        registry: Box<str>,
        repository: Box<str>,
        user: Option<Box<str>>,
        said: Option<String>,
    },
    #[error("{host} answered {status}{}", quote(said))]
    Status { host: String, status: StatusCode, said: Option<String>, retry_after: Option<Duration> },
    #[error("cannot read the server's own login")]
    Logins(#[from] CredentialsError),
    #[error("{host} {fault}")]
    Protocol { host: String, fault: &'static str },
    #[error("bytes {start} to {end} are not inside a blob of {size}")]
    Range { start: u64, end: u64, size: u64 },
    #[error("no repository is known to have the blob")]
    Nowhere,
    /// The registry's own failure, and those of the places that were asked in its stead.
    #[error("{}; elsewhere: {}", causes(&**own), all(others))]
    Everywhere { own: Box<Self>, others: Vec<Self> },
}

fn all(errors: &[RegistryError]) -> String {
    errors.iter().map(|error| causes(error)).collect::<Vec<_>>().join("; ")
}

fn quote(said: &Option<String>) -> String {
    said.as_ref().map(|said| format!(": {said}")).unwrap_or_default()
}

fn who(user: &Option<Box<str>>, nobody: &str) -> String {
    user.as_ref().map_or_else(|| nobody.to_owned(), |user| format!("the user `{user}`"))
}

impl RegistryError {
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::Client(_) => Some("install the package `ca-certificates`".to_owned()),
            Self::Unreachable { host, source } if is_tls_failure(source) => Some(format!(
                "if it speaks plain HTTP or has a certificate of its own, \
                 start the server with `aenv serve --insecure-registry {host}`"
            )),
            Self::PlainHttp { host } => Some(format!(
                "to allow that, start the server with `aenv serve --insecure-registry {host}`"
            )),
            Self::NotAllowed { host } => Some(format!(
                "to allow that, start the server with `aenv serve --allow-redirect {host}`"
            )),
            Self::NotFound { .. } => Some("check the image's name and tag".to_owned()),
            Self::Denied { registry, .. } => {
                Some(format!("check the image's name, or log in with `docker login {registry}`"))
            }
            Self::ReadOnly { registry, .. } => {
                Some(format!("log in with `docker login {registry}`"))
            }
            Self::Everywhere { own, others } => {
                own.hint().or_else(|| others.iter().find_map(Self::hint))
            }
            Self::Status { status: StatusCode::TOO_MANY_REQUESTS, .. } => {
                Some("wait, or log in with `docker login` for a higher limit".to_owned())
            }
            _ => None,
        }
    }

    /// Whether the registry lacks what was asked for, or no longer shows it to this login.
    pub fn is_missing(&self) -> bool {
        match self {
            Self::NotFound { .. } | Self::Denied { .. } | Self::Nowhere => true,
            Self::Everywhere { own, .. } => own.is_missing() && !self.is_transient(),
            _ => false,
        }
    }

    /// The failure of the registry itself, without those of its mirrors.
    pub fn own(&self) -> &Self {
        if let Self::Everywhere { own, .. } = self { own } else { self }
    }

    /// Whether the registry may answer differently to another login.
    pub fn login_may_help(&self) -> bool {
        matches!(
            self.own(),
            Self::Denied { .. } | Self::Status { status: StatusCode::TOO_MANY_REQUESTS, .. }
        )
    }

    /// If the registry has said that it is busy, the least time to wait.
    pub(crate) fn busy_for(&self) -> Option<Duration> {
        match self.own() {
            own @ Self::Status { retry_after, .. } if own.is_transient() => {
                Some(retry_after.unwrap_or_default())
            }
            _ => None,
        }
    }

    /// Whether asking again may help.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::Interrupted { .. } | Self::Silent { .. } => true,
            Self::Status { status: StatusCode::TOO_MANY_REQUESTS, .. } => true,
            Self::Status { status: StatusCode::REQUEST_TIMEOUT, .. } => true,
            Self::Status { status, .. } => status.is_server_error(),
            Self::Everywhere { own, others } => {
                own.is_transient() || others.iter().any(Self::is_transient)
            }
            _ => false,
        }
    }
}

fn is_tls_failure(error: &(dyn std::error::Error + 'static)) -> bool {
    // An `io::Error` skips the error that it wraps when asked for its source.
    let inner = match error.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => error.source(),
    };
    error.is::<rustls::Error>() || inner.is_some_and(is_tls_failure)
}
