//! How a call fails.

use aenv_types::Blame;
use reqwest::StatusCode;
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{url:?} cannot be a server's URL: {reason}")]
    Url { url: String, reason: &'static str },
    #[error("an API key is printable ASCII, and not empty")]
    Key,
    #[error("the certificate to trust is not in PEM")]
    Root,
    #[error("cannot set up the HTTP client")]
    Setup(#[source] reqwest::Error),
    #[error("cannot reach the server at {url}")]
    Unreachable { url: String, source: Box<dyn std::error::Error + Send + Sync> },
    #[error("the exchange with the server broke off")]
    Broken(#[source] reqwest::Error),
    #[error("cannot understand the reply: {0}")]
    Reply(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// What the server or a guest's agent said was wrong. An agent's words are a guest's.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// 200 if a stream had already begun.
    pub status: StatusCode,
    pub message: String,
    /// The control plane's `error_code`, or the code of an agent's RPC, such as `not_found`.
    pub error_code: Option<String>,
    pub hint: Option<String>,
    /// Whose fault it is, if the server has said so.
    pub fault: Option<Blame>,
}

impl Refusal {
    /// Reads E2B's shape, whose `code` is a status, and Connect's, whose `code` is a name.
    pub(crate) fn of(status: StatusCode, body: &Value) -> Self {
        let text = |field: &str| body[field].as_str().map(str::to_owned);
        let numbered = body["code"].as_u64().and_then(|code| u16::try_from(code).ok());
        Self {
            status: numbered.and_then(|code| StatusCode::from_u16(code).ok()).unwrap_or(status),
            message: text("message").unwrap_or_else(|| format!("the server answered {status}")),
            error_code: text("error_code").or_else(|| text("code")),
            hint: text("hint"),
            fault: None,
        }
    }
}

impl Error {
    pub fn refusal(&self) -> Option<&Refusal> {
        if let Self::Refused(refusal) = self { Some(refusal) } else { None }
    }

    pub fn status(&self) -> Option<StatusCode> {
        Some(self.refusal()?.status)
    }

    /// The refusal's message, or else this error and its causes.
    pub fn message(&self) -> String {
        aenv_types::causes(self)
    }

    pub fn error_code(&self) -> Option<&str> {
        self.refusal()?.error_code.as_deref()
    }

    pub fn hint(&self) -> Option<&str> {
        self.refusal()?.hint.as_deref()
    }

    pub(crate) fn broken(error: reqwest::Error) -> Self {
        Self::Broken(error.without_url())
    }

    pub(crate) fn reply(problem: impl ToString) -> Self {
        Self::Reply(problem.to_string())
    }
}
