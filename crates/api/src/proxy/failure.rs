//! The proxy's own replies. The SDKs choose an exception by their status and their words.

use aenv_control::{End, Kind, Refusal, RouteError};
use aenv_types::causes;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Failure {
    code: u16,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
}

pub(super) fn not_running(why: impl std::fmt::Display) -> String {
    format!("The sandbox was not found: {why}")
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { code: status.as_u16(), message: message.into(), sandbox_id: None, port: None }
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
            Kind::NotFound | Kind::Conflict => Self::bad_gateway(not_running(refusal)),
            Kind::Invalid | Kind::Unresponsive => Self::bad_gateway(refusal.message),
            Kind::Full => Self::new(StatusCode::TOO_MANY_REQUESTS, refusal.message),
            Kind::Stopping | Kind::Unavailable => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, refusal.message)
            }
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
        (StatusCode::from_u16(self.code).unwrap_or(StatusCode::BAD_GATEWAY), Json(self))
            .into_response()
    }
}
