//! Reading replies, of which those from a guest can be of any length.

use reqwest::Response;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Refusal, Result};

/// A directory of some hundred thousand entries fits.
const MOST_BYTES: usize = 128 << 20;

/// An empty body reads as `null`.
pub(crate) async fn json<T: DeserializeOwned>(mut response: Response) -> Result<T> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(Error::broken)? {
        if body.len() + chunk.len() > MOST_BYTES {
            return Err(Error::reply(format!("it is over {MOST_BYTES} bytes")));
        }
        body.extend_from_slice(&chunk);
    }
    serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).map_err(Error::reply)
}

pub(crate) async fn accepted(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() || status.is_informational() {
        return Ok(response);
    }
    Err(Refusal::of(status, &json::<Value>(response).await.unwrap_or_default()).into())
}
