//! Making a template from an image, and an image from a template.

use aenv_types::Blame;
use aenv_types::image::{ImageInfo, NewImage};
use aenv_types::pull::{PullEvent, PullRequest, PushEvent, PushRequest};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;

use crate::reply::Lines;
use crate::{Client, Error, Refusal, Result};

fn failure(message: String, hint: Option<String>, fault: Option<Blame>) -> Error {
    Refusal { status: StatusCode::OK, message, error_code: None, hint, fault }.into()
}

impl Client {
    /// Every tag of every template, or the one that `name` stands for.
    pub async fn images(&self, name: Option<&str>) -> Result<Vec<ImageInfo>> {
        self.ask(self.keyed(Method::GET, "/aenv/v1/images").query(&[("name", name)])).await
    }

    pub async fn add_image(&self, new: &NewImage) -> Result<ImageInfo> {
        self.post("/aenv/v1/images", new).await
    }

    /// Reports every event but `Failed`, which becomes the error.
    pub async fn pull(
        &self,
        request: &PullRequest,
        mut on_event: impl FnMut(&PullEvent),
    ) -> Result<()> {
        let request = self.keyed(Method::POST, "/aenv/v1/pulls").json(request);
        let outcome = |event| {
            if let PullEvent::Failed { message, hint, fault } = event {
                return Some(Err(failure(message, hint, fault)));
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
            PushEvent::Failed { message, hint } => Some(Err(failure(message, hint, None))),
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
        let mut lines = Lines::new(self.send(request).await?);
        loop {
            if let Some(outcome) = outcome(lines.next().await?) {
                return outcome;
            }
        }
    }
}
