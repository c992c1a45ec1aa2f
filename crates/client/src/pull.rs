//! Making a template from an image, and an image from a template.

use aenv_types::pull::{PullEvent, PullRequest, PushEvent, PushRequest};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;

use crate::{Client, Error, Refusal, Result};

fn failure(message: String, hint: Option<String>) -> Error {
    Refusal { status: StatusCode::OK, message, error_code: None, hint }.into()
}

impl Client {
    /// Reports every event but `Failed`, which becomes the error.
    pub async fn pull(
        &self,
        request: &PullRequest,
        mut on_event: impl FnMut(&PullEvent),
    ) -> Result<()> {
        let request = self.keyed(Method::POST, "/aenv/v1/pulls").json(request);
        let outcome = |event| {
            if let PullEvent::Failed { message, hint } = event {
                return Some(Err(failure(message, hint)));
            }
            on_event(&event);
            matches!(event, PullEvent::Done { .. }).then_some(Ok(()))
        };
        self.follow_events(request, outcome).await
    }

    /// Reports each layer's progress, and gives the image's name by digest.
    pub async fn push(
        &self,
        request: &PushRequest,
        mut on_event: impl FnMut(&PushEvent),
    ) -> Result<String> {
        let request = self.keyed(Method::POST, "/aenv/v1/pushes").json(request);
        let outcome = |event| match event {
            PushEvent::Failed { message, hint } => Some(Err(failure(message, hint))),
            PushEvent::Done { image } => Some(Ok(image)),
            PushEvent::Layer { .. } => {
                on_event(&event);
                None
            }
        };
        self.follow_events(request, outcome).await
    }

    /// Reads an event a line, until one gives the outcome.
    async fn follow_events<E: DeserializeOwned, T>(
        &self,
        request: RequestBuilder,
        mut outcome: impl FnMut(E) -> Option<Result<T>>,
    ) -> Result<T> {
        let (mut response, mut unread) = (self.send(request).await?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(Error::broken)? {
            unread.extend_from_slice(&chunk);
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                let event = serde_json::from_slice(&unread[..end]).map_err(Error::reply)?;
                unread.drain(..=end);
                if let Some(outcome) = outcome(event) {
                    return outcome;
                }
            }
        }
        Err(Error::reply("it ended before the work did"))
    }
}
