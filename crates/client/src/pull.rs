//! Making a template from an image.

use aenv_types::pull::{PULL_PATH, PullEvent, PullRequest};
use reqwest::Method;

use crate::{Client, Error, Refusal, Result};

impl Client {
    /// Reports every event but `Failed`, which becomes the error.
    pub async fn pull(
        &self,
        request: &PullRequest,
        mut on_event: impl FnMut(&PullEvent),
    ) -> Result<()> {
        let mut response = self.send(self.keyed(Method::POST, PULL_PATH).json(request)).await?;
        let (status, mut unread) = (response.status(), Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(Error::broken)? {
            unread.extend_from_slice(&chunk);
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                let event = serde_json::from_slice(&unread[..end]).map_err(Error::reply)?;
                unread.drain(..=end);
                if let PullEvent::Failed { message, hint } = event {
                    return Err(Refusal { status, message, error_code: None, hint }.into());
                }
                on_event(&event);
                if let PullEvent::Done { .. } = event {
                    return Ok(());
                }
            }
        }
        Err(Error::reply("it ended before the pull did"))
    }
}
