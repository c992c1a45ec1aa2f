//! Errors in E2B's shape.

use aenv_control::{Kind, Refusal};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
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
    #[serde(skip)]
    undone: Option<Undone>,
}

/// Among a reply's extensions: nothing was done, and a gateway may send the request again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Undone;

impl Undone {
    pub fn of(kind: Kind) -> Option<Self> {
        matches!(kind, Kind::Stopping | Kind::Elsewhere).then_some(Self)
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            code: status.as_u16(),
            message: message.into(),
            error_code: None,
            hint: None,
            undone: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unsupported(option: &str, instead: &str) -> Self {
        Self::invalid(format!("`{option}` is not supported by aenv")).hint(instead)
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl From<Refusal> for ApiError {
    fn from(Refusal { kind, message, hint }: Refusal) -> Self {
        let (status, error_code) = match kind {
            Kind::Invalid => (StatusCode::BAD_REQUEST, None),
            Kind::Forbidden => (StatusCode::FORBIDDEN, None),
            Kind::OverQuota => (StatusCode::FORBIDDEN, Some("over_quota")),
            Kind::TooFast => (StatusCode::TOO_MANY_REQUESTS, Some("rate_limited")),
            Kind::NotFound => (StatusCode::NOT_FOUND, None),
            Kind::Ended(cause) => (StatusCode::NOT_FOUND, Some(cause.name())),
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
        Self { code: status.as_u16(), message, error_code, hint, undone: Undone::of(kind) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, self.undone.map(Extension), Json(self)).into_response();
        // Nothing was done in either case, so the SDKs' retries are safe.
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
