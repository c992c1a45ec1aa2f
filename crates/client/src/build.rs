//! Building a template from a Dockerfile.

use std::io;

use aenv_types::BuildId;
use aenv_types::build::{BuildRequest, Failure, LogLine, Progress};
use aenv_types::build::{Started, State, Tally};
use bytes::Bytes;
use futures_util::Stream;
use reqwest::{Body, Method, StatusCode};

use crate::client::encode;
use crate::{Client, Result};

impl Client {
    pub async fn has_context(&self, digest: &str) -> Result<bool> {
        match self
            .request(Method::GET, &format!("/aenv/v1/contexts/{}", encode(digest)), None)
            .await
        {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(false),
            found => found.map(|_| true),
        }
    }

    pub async fn send_context(
        &self,
        digest: &str,
        tar: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let request = self.keyed(Method::PUT, &format!("/aenv/v1/contexts/{}", encode(digest)));
        self.send(request.body(Body::wrap_stream(tar))).await.map(drop)
    }

    pub async fn start_build(&self, request: &BuildRequest) -> Result<Started> {
        self.post("/aenv/v1/builds", request).await
    }

    /// Gives the whole log, and then how the build ended.
    pub async fn follow_build(
        &self,
        build: &BuildId,
        mut on_line: impl FnMut(&LogLine),
    ) -> Result<std::result::Result<Tally, Failure>> {
        let mut from = 0;
        loop {
            let request = self.keyed(Method::GET, &format!("/aenv/v1/builds/{build}?from={from}"));
            let Progress { state, lines, .. } = self.ask(request).await?;
            lines.iter().for_each(&mut on_line);
            from += lines.len();
            match state {
                State::Ready(tally) if lines.is_empty() => return Ok(Ok(tally)),
                State::Failed(failure) if lines.is_empty() => return Ok(Err(failure)),
                _ => {}
            }
        }
    }

    /// Returns once it has ended.
    pub async fn cancel_build(&self, build: &BuildId) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &format!("/aenv/v1/builds/{build}"))).await
    }
}
