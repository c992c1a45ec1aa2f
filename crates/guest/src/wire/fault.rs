//! Why a request failed, in the terms of both protocols.

use std::io::{self, ErrorKind};
use std::path::Path;

use hyper::StatusCode;
use serde::Serialize;

use super::Response;
use crate::step::StepError;

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    AlreadyExists,
    DeadlineExceeded,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotFound,
    /// Connect has no code for it, and the SDKs would take `resource_exhausted` for a rate limit.
    #[serde(rename = "internal")]
    NoSpace,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unimplemented,
}

#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

impl Fault {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn not_found(message: String) -> Self {
        Self::new(Code::NotFound, message)
    }

    pub fn already_exists(message: String) -> Self {
        Self::new(Code::AlreadyExists, message)
    }

    pub fn internal(error: &dyn std::error::Error) -> Self {
        Self::new(Code::Internal, aenv_types::causes(error))
    }

    pub fn not_a_directory(path: &Path) -> Self {
        Self::invalid(format!("path '{}' is not a directory", path.display()))
    }

    /// `action` follows "cannot" and takes the path as its object.
    pub fn io(action: &str, path: &Path, error: &io::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Code::NotFound,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::NoSpace,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
            ErrorKind::DirectoryNotEmpty | ErrorKind::CrossesDevices => Code::FailedPrecondition,
            ErrorKind::InvalidFilename | ErrorKind::InvalidInput | ErrorKind::IsADirectory => {
                Code::InvalidArgument
            }
            _ => Code::Internal,
        };
        // Clients look for Go's wording, such as "is a directory", which is in lower case.
        let cause = error.to_string().to_ascii_lowercase();
        Self::new(code, format!("cannot {action} '{}': {cause}", path.display()))
    }

    pub fn status(&self) -> StatusCode {
        match self.code {
            Code::AlreadyExists => StatusCode::CONFLICT,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Code::FailedPrecondition | Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        }
    }

    /// Turns the fault into the answer of a route that is not an RPC.
    pub fn plain(self) -> Response {
        super::failure(self.status(), &self.message)
    }
}

impl From<StepError> for Fault {
    fn from(error: StepError) -> Self {
        Self::internal(&error)
    }
}
