//! Failures in Docker's shape, and which of the server's are worth another try.

use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use aenv_types::Blame;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

/// How long a request waits for a server that is away or full.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const RETRY_AFTER: Duration = Duration::from_millis(250);

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Error {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn missing(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub(crate) fn fault(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(crate) fn unsupported(what: impl Display) -> Self {
        Self::invalid(format!("{what} is not supported by aenv"))
    }

    pub(crate) fn is_fault(&self) -> bool {
        self.status.is_server_error()
    }
}

impl From<aenv_client::Error> for Error {
    fn from(error: aenv_client::Error) -> Self {
        let hint = error.hint().map(|hint| format!(" ({hint})")).unwrap_or_default();
        let refusal = error.refusal().filter(|it| it.fault != Some(Blame::Platform));
        let status = match refusal.map(|it| it.status) {
            Some(
                status @ (StatusCode::NOT_FOUND | StatusCode::CONFLICT | StatusCode::FORBIDDEN),
            ) => status,
            Some(status) if status.is_client_error() => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.message() + &hint)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl std::error::Error for Error {}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"message": self.message}))).into_response()
    }
}

/// Repeats a call for as long as the server has certainly not acted on it, and may later.
pub async fn patiently<T, F: Future<Output = Result<T, aenv_client::Error>>>(
    call: impl Fn() -> F,
) -> Result<T, aenv_client::Error> {
    let began = Instant::now();
    let may_pass = |error: &aenv_client::Error| {
        matches!(error, aenv_client::Error::Unreachable { .. })
            || matches!(
                error.status(),
                Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
            )
    };
    loop {
        match call().await {
            Err(error) if may_pass(&error) && began.elapsed() < PATIENCE => {
                tokio::time::sleep(RETRY_AFTER).await
            }
            outcome => return outcome,
        }
    }
}
