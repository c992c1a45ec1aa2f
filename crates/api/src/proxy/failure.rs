//! The proxy's own replies. The SDKs choose an exception by their status and their words.

use aenv_control::{Kind, Refusal, RouteError};
use aenv_types::{Blame, causes};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;

use crate::error::{Blamed, Undone};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Failure {
    code: u16,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
    /// It goes in a header alone, because programs compare the body with that of E2B's agent.
    #[serde(skip)]
    fault: Blame,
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
            fault: Blame::Caller,
            undone: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    /// For a guest that does not answer as it should.
    pub fn bad_gateway(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, message).blame(Blame::Agent)
    }

    pub fn blame(self, fault: Blame) -> Self {
        Self { fault, ..self }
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
        let blame = refusal.kind.blame();
        let failure = match refusal.kind {
            // Another status is another type of exception, so a trainer can tell this from the rest.
            Kind::Ended(_, Blame::Platform) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, refusal.message)
            }
            Kind::NotFound | Kind::Ended(..) | Kind::Conflict => {
                Self::bad_gateway(not_running(refusal))
            }
            Kind::Invalid | Kind::Unresponsive | Kind::Unusable => {
                Self::bad_gateway(refusal.message)
            }
            Kind::Forbidden | Kind::OverQuota => Self::new(StatusCode::FORBIDDEN, refusal.message),
            Kind::Full | Kind::TooFast => Self::new(StatusCode::TOO_MANY_REQUESTS, refusal.message),
            Kind::Stopping | Kind::Elsewhere | Kind::Down | Kind::Unavailable => Self {
                undone: Undone::of(&refusal),
                ..Self::new(StatusCode::SERVICE_UNAVAILABLE, refusal.message)
            },
            Kind::Fault => Self::new(StatusCode::INTERNAL_SERVER_ERROR, refusal.message),
        };
        failure.blame(blame)
    }
}

impl From<RouteError> for Failure {
    fn from(error: RouteError) -> Self {
        let blame = error.blame();
        let failure = match error {
            _ if blame == Blame::Platform => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, causes(&error))
            }
            RouteError::Ended(end) => Self::bad_gateway(not_running(end)),
            RouteError::Closed => Self::bad_gateway("The sandbox is running but port is not open"),
            RouteError::Unreachable(_) => Self::bad_gateway(causes(&error)),
        };
        failure.blame(blame)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code).unwrap_or(StatusCode::BAD_GATEWAY);
        (status, self.undone.map(Extension), Blamed(self.fault), Json(self)).into_response()
    }
}
