//! Errors in E2B's shape.

use aenv_control::Kind;
use aenv_types::refusal::BLAME_HEADER;
use aenv_types::{Blame, Refusal};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub(crate) struct ApiError {
    /// The HTTP status.
    code: u16,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_code: Option<&'static str>,
    /// What to do about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,

    fault: Blame,
    outcome: Outcome,
    #[serde(skip)]
    undone: Option<Undone>,
}

/// Whether the request has changed anything.
#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    NotDone,
    /// Some or all of it may have been done. Send it again under the same `Idempotency-Key`.
    Unknown,
}

/// Says in a header, and to the metrics, whose fault a failed reply is.
pub(crate) struct Blamed(pub Blame);

impl IntoResponseParts for Blamed {
    type Error = std::convert::Infallible;

    fn into_response_parts(
        self,
        mut parts: ResponseParts,
    ) -> std::result::Result<ResponseParts, Self::Error> {
        parts.headers_mut().insert(BLAME_HEADER, HeaderValue::from_static(self.0.name()));
        parts.extensions_mut().insert(self.0);
        Ok(parts)
    }
}

/// Among a reply's extensions: nothing was done, and a gateway may send the request again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Undone;

impl Undone {
    pub fn of(refusal: &Refusal) -> Option<Self> {
        let may_go_elsewhere = matches!(refusal.kind, Kind::Stopping | Kind::Elsewhere);
        (may_go_elsewhere && !refusal.may_have_acted).then_some(Self)
    }
}

impl ApiError {
    /// For a request that is refused before anything is done.
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let may_pass =
            [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        Self {
            code: status.as_u16(),
            message: message.into(),
            error_code: None,
            hint: None,
            fault: if may_pass || status.is_server_error() {
                Blame::Platform
            } else {
                Blame::Caller
            },
            outcome: Outcome::NotDone,
            undone: None,
        }
    }

    pub fn blame(self, fault: Blame) -> Self {
        Self { fault, ..self }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let undone = Undone::of(&refusal);
        let Refusal { kind, message, hint, may_have_acted } = refusal;
        let (status, error_code) = match kind {
            Kind::Invalid | Kind::Unusable => (StatusCode::BAD_REQUEST, None),
            Kind::Forbidden => (StatusCode::FORBIDDEN, None),
            Kind::OverQuota => (StatusCode::FORBIDDEN, Some("over_quota")),
            Kind::TooFast => (StatusCode::TOO_MANY_REQUESTS, Some("rate_limited")),
            Kind::NotFound => (StatusCode::NOT_FOUND, None),
            Kind::Ended(cause, _) => (StatusCode::NOT_FOUND, Some(cause.name())),
            Kind::Conflict => (StatusCode::CONFLICT, None),
            Kind::Unresponsive => {
                (StatusCode::CONFLICT, Some("sandbox_snapshot_guest_agent_unresponsive"))
            }
            Kind::Full => (StatusCode::TOO_MANY_REQUESTS, None),
            Kind::Stopping | Kind::Elsewhere => (StatusCode::SERVICE_UNAVAILABLE, None),
            Kind::Down => (StatusCode::SERVICE_UNAVAILABLE, Some("cluster_unavailable")),
            Kind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, Some("store_unavailable")),
            Kind::Fault => {
                tracing::error!("{message}");
                (StatusCode::INTERNAL_SERVER_ERROR, Some("platform_fault"))
            }
        };
        // Clients repeat a request after a 429 or a 503, so those must mean that nothing was done.
        let status = if may_have_acted && invites_retry(status) {
            StatusCode::GATEWAY_TIMEOUT
        } else {
            status
        };
        let outcome = if may_have_acted { Outcome::Unknown } else { Outcome::NotDone };
        Self {
            code: status.as_u16(),
            message,
            error_code,
            hint,
            fault: kind.blame(),
            outcome,
            undone,
        }
    }
}

fn invites_retry(status: StatusCode) -> bool {
    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response =
            (status, self.undone.map(Extension), Blamed(self.fault), Json(self)).into_response();
        if invites_retry(status) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
