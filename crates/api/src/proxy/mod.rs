//! Traffic into guests. Tokens are checked here, so no guest holds one.

mod agent;
mod commands;
mod failure;
pub(crate) mod frames;
mod port;
mod record;
pub(crate) mod signature;
pub(crate) mod streams;
mod target;
mod unverified;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};

pub(crate) use self::failure::Failure;
pub(crate) use self::target::{Target, host};
use crate::state::Api;

pub(crate) async fn forward(api: &Api, target: Target, request: Request) -> Response {
    let (sandbox, port) = match target {
        Target::Port { sandbox, port } => (sandbox, port),
        Target::SignedFile => match find_signer(api, &request) {
            Ok(sandbox) => (sandbox, aenv_types::agent::PORT),
            Err(failure) => return failure.into_response(),
        },
        Target::Invalid(problem) => return Failure::invalid(problem).into_response(),
    };
    let response = if port == aenv_types::agent::PORT {
        agent::forward(api, &sandbox, request).await
    } else {
        port::forward(api, &sandbox, port, request).await
    };
    response.unwrap_or_else(|failure| failure.at(sandbox, port).into_response())
}

fn find_signer(api: &Api, request: &Request) -> Result<String, Failure> {
    let (query, (_, writes)) = (request.uri().query().unwrap_or_default(), signature::of(request)?);
    api.control.sandboxes.signer(query, writes).map(String::from).ok_or_else(signature::no_signer)
}
