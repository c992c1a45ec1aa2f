//! The proxy's own replies. The SDKs choose an exception by their status and their words.

use aenv_control::{End, Kind, Refusal, RouteError};
use aenv_types::causes;
use aenv_types::end::Cause;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;

use crate::error::Undone;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Failure {
    code: u16,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
    #[serde(skip)]
    undone: Option<Undone>,
}

pub(super) fn not_running(why: impl std::fmt::Display) -> String {
    format!("The sandbox was not found: {why}")
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            code: status.as_u16(),
            message: message.into(),
            sandbox_id: None,
            port: None,
            undone: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn bad_gateway(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, message)
    }

    /// Says where the request was going, when it is the way there that failed.
    pub fn at(self, sandbox: String, port: u16) -> Self {
        if self.code == StatusCode::UNAUTHORIZED {
            return self;
        }
        Self { sandbox_id: Some(sandbox), port: Some(port), ..self }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal.kind {
            // Another status is another type of exception, so a trainer can tell this from the rest.
            Kind::Ended(Cause::PlatformFault) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, refusal.message)
            }
            Kind::NotFound | Kind::Ended(_) | Kind::Conflict => {
                Self::bad_gateway(not_running(refusal))
            }
            Kind::Invalid | Kind::Unresponsive => Self::bad_gateway(refusal.message),
            Kind::Forbidden | Kind::OverQuota => Self::new(StatusCode::FORBIDDEN, refusal.message),
            Kind::Full | Kind::TooFast => Self::new(StatusCode::TOO_MANY_REQUESTS, refusal.message),
            Kind::Stopping | Kind::Elsewhere | Kind::Down | Kind::Unavailable => Self {
                undone: Undone::of(refusal.kind),
                ..Self::new(StatusCode::SERVICE_UNAVAILABLE, refusal.message)
            },
            Kind::Fault => Self::new(StatusCode::INTERNAL_SERVER_ERROR, refusal.message),
        }
    }
}

impl From<RouteError> for Failure {
    fn from(error: RouteError) -> Self {
        match error {
            RouteError::Ended(end @ End::PlatformFault(_)) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, end.to_string())
            }
            RouteError::Ended(end) => Self::bad_gateway(not_running(end)),
            RouteError::Closed => Self::bad_gateway("The sandbox is running but port is not open"),
            RouteError::Unreachable(_) => Self::bad_gateway(causes(&error)),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code).unwrap_or(StatusCode::BAD_GATEWAY);
        (status, self.undone.map(Extension), Json(self)).into_response()
    }
}
