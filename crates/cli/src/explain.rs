//! Makes an error fit to show.

use aenv_client::{Error, StatusCode};
use aenv_types::causes;
use anyhow::Result;
use futures_util::{StreamExt, stream};

use crate::failure::{self, maybe_hinted};
use crate::print::escaped;

/// The proxy starts with these words for the SDKs' sake, even of a sandbox that is only paused.
const NOT_RUNNING: &str = "The sandbox was not found: ";

/// Takes the hint from a client's error, and escapes what may be a guest's words.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    let message = escaped(&causes(error.as_ref()).replacen(NOT_RUNNING, "", 1));
    let of_client = || error.chain().find_map(|cause| hint_for(cause.downcast_ref()?));
    maybe_hinted(message, failure::hint(&error).or_else(of_client).map(escaped))
}

fn hint_for(error: &Error) -> Option<&str> {
    match error {
        Error::Unreachable { source, .. } if source.to_string().contains("UnknownIssuer") => {
            Some("set SSL_CERT_FILE to a copy of the ca.crt in the server's data directory")
        }
        Error::Unreachable { .. } => {
            Some("check that it is running; AENV_URL or `aenv auth` names another")
        }
        Error::Refused(refusal)
            if refusal.status == StatusCode::BAD_GATEWAY && refusal.message.contains("paused") =>
        {
            Some("`aenv resume` lets it go on")
        }
        _ => error.hint(),
    }
}

/// Reports every failure but the last, which it returns.
pub fn all(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors = results.into_iter().filter_map(Result::err);
    let last = errors.reduce(|earlier, later| {
        failure::report(&explain(earlier));
        later
    });
    last.map_or(Ok(()), Err)
}

/// Runs `act` on every name, `at_once` at a time, even if some fail. Failures go to [`all`].
pub async fn each(
    names: &[String],
    at_once: usize,
    act: impl AsyncFn(&str) -> Result<()>,
) -> Result<()> {
    all(stream::iter(names).map(|name| act(name)).buffered(at_once).collect::<Vec<_>>().await)
}
