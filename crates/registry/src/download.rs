//! A blob as a stream that goes on where it was if the connection breaks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::RANGE;
use reqwest::{Response, StatusCode};

use crate::client::Places;
use crate::endpoint::Endpoint;
use crate::transport::{Ask, SILENCE, next_chunk};
use crate::{Client, Repository, Result};

/// How often in a row a body may break off without a new byte.
const RETRIES: u32 = 3;

/// A blob that is being downloaded. The caller must check its digest.
#[derive(Debug)]
pub struct Download {
    places: Places,
    digest: String,
    patience: Duration,
    silence: Duration,
    response: Option<Response>,
    delivered: u64,
    /// Bytes that come a second time, from a server that ignores `Range`.
    repeated: u64,
}

impl Client {
    /// Prepares to download a blob from whichever of `repositories` has it.
    pub fn download(&self, repositories: &[Repository], digest: &str) -> Result<Download> {
        Ok(Download::new(self.places(repositories)?, digest, self.patience))
    }
}

impl Download {
    pub(crate) fn new(places: Places, digest: &str, patience: Duration) -> Self {
        let (digest, silence) = (digest.to_owned(), SILENCE);
        Self { places, digest, patience, silence, response: None, delivered: 0, repeated: 0 }
    }

    /// Begins with a response that has the blob from its first byte.
    pub(crate) fn reading(self, response: Response, silence: Duration) -> Self {
        Self { response: Some(response), silence, ..self }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut failures = 0;
        loop {
            let response = match self.response.take() {
                Some(response) => response,
                None => self.reconnect().await?,
            };
            match self.read(response).await {
                Err(_) if failures < RETRIES => failures += 1,
                outcome => return outcome,
            }
        }
    }

    async fn read(&mut self, mut response: Response) -> Result<Option<Bytes>> {
        while let Some(chunk) = next_chunk(&mut response, self.silence).await? {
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

    async fn reconnect(&mut self) -> Result<Response> {
        let request = |endpoint| self.request(endpoint);
        let response = self.places.first(&self.digest, self.patience, request).await?;
        let resumed = response.status() == StatusCode::PARTIAL_CONTENT;
        self.repeated = if resumed { 0 } else { self.delivered };
        Ok(response)
    }

    async fn request(&self, endpoint: Arc<Endpoint>) -> Result<Response> {
        let mut ask = Ask::get(endpoint.url("blobs", &self.digest).await?).within(self.silence);
        if self.delivered > 0 {
            ask = ask.header(RANGE, &format!("bytes={}-", self.delivered));
        }
        endpoint.fetch(ask, &self.digest).await
    }
}
