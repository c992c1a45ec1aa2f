//! What a build does to a guest's files.

use std::sync::Arc;

use hyper::StatusCode;

use crate::context::Context;
use crate::wire::{self, Request, Response};

pub const PREFIX: &str = "/aenv/build/";

pub async fn call(_: Arc<Context>, _: Request) -> Response {
    wire::failure(StatusCode::NOT_FOUND, "the agent has no such route")
}
