//! Reading replies, of which those from a guest can be of any length.

use aenv_types::refusal::BLAME_HEADER;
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
    // The body may be a guest's own, and only the header is the server's word.
    let said = response.headers().get(BLAME_HEADER).and_then(|fault| fault.to_str().ok());
    let fault = said.and_then(|fault| serde_json::from_value(fault.into()).ok());
    Err(Refusal {
        fault,
        ..Refusal::of(status, &json::<Value>(response).await.unwrap_or_default())
    }
    .into())
}

/// A reply that has a line of JSON for each event. Empty lines are passed over.
#[derive(Debug)]
pub(crate) struct Lines {
    response: Response,
    unread: Vec<u8>,
}

impl Lines {
    pub fn new(response: Response) -> Self {
        Self { response, unread: Vec::new() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            match self.unread.iter().position(|&byte| byte == b'\n') {
                Some(0) => drop(self.unread.remove(0)),
                Some(end) => {
                    let line = Vec::from_iter(self.unread.drain(..=end));
                    return serde_json::from_slice(&line).map_err(Error::reply);
                }
                None => {
                    let chunk = self.response.chunk().await.map_err(Error::broken)?;
                    self.unread
                        .extend(chunk.ok_or_else(|| Error::reply("it ended before the work did"))?);
                }
            }
        }
    }
}
