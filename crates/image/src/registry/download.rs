//! A blob as a stream that goes on where it was if the connection breaks.

use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode};

use super::transport::interrupted;
use super::{Registry, RegistryError};

/// How often in a row a download may fail without a new byte.
const RETRIES: u32 = 3;
const BACKOFF: Duration = Duration::from_millis(250);

pub(crate) struct Download<'a> {
    registry: &'a Registry,
    digest: &'a str,
    response: Option<Response>,
    delivered: u64,
    /// Bytes that come a second time, from a server that ignores `Range`.
    repeated: u64,
}

impl<'a> Download<'a> {
    pub(super) fn new(registry: &'a Registry, digest: &'a str) -> Self {
        Self { registry, digest, response: None, delivered: 0, repeated: 0 }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, RegistryError> {
        let mut failures = 0;
        loop {
            match self.try_next().await {
                Err(error) if error.is_transient() && failures < RETRIES => {
                    tokio::time::sleep(BACKOFF * (failures * failures)).await;
                    failures += 1;
                }
                outcome => return outcome,
            }
        }
    }

    async fn try_next(&mut self) -> Result<Option<Bytes>, RegistryError> {
        let mut response = match self.response.take() {
            Some(response) => response,
            None => self.request().await?,
        };
        while let Some(chunk) =
            response.chunk().await.map_err(|error| interrupted(response.url(), error))?
        {
            let old = chunk.len().min(usize::try_from(self.repeated).unwrap_or(usize::MAX));
            self.repeated -= old as u64;
            if old < chunk.len() {
                self.delivered += (chunk.len() - old) as u64;
                self.response = Some(response);
                return Ok(Some(chunk.slice(old..)));
            }
        }
        Ok(None)
    }

    async fn request(&mut self) -> Result<Response, RegistryError> {
        let mut headers = HeaderMap::new();
        if self.delivered > 0 {
            let range = HeaderValue::try_from(format!("bytes={}-", self.delivered));
            headers.extend(range.ok().map(|range| (RANGE, range)));
        }
        let response = self.registry.get("blobs", self.digest, headers).await?;
        let resumed = response.status() == StatusCode::PARTIAL_CONTENT;
        self.repeated = if resumed { 0 } else { self.delivered };
        Ok(response)
    }
}
