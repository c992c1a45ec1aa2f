//! Sending each team's events to its webhook, signed as the Standard Webhooks specification has it.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Catalog, CatalogError, Due};
use aenv_cluster::Locks;
use aenv_types::access::Webhook;
use aenv_types::{Team, causes, now};
use base64::prelude::*;
use futures_util::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{Client, redirect};
use sha2::Sha256;
use tokio_util::task::AbortOnDropHandle;

/// How long an event is sent again before it is given up.
pub const TRIED_FOR: Duration = Duration::from_secs(24 * 3600);
/// How many events of each team may wait.
pub const MOST_WAITING: u32 = 100_000;
const AT_ONCE: u32 = 64;
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How often a node tries to become the one that sends a team's events.
const TRY_LOCK_EVERY: Duration = Duration::from_secs(10);

fn signature(secret: &str, id: &str, seconds: i64, body: &str) -> String {
    let decoded = secret.strip_prefix("whsec_").and_then(|key| BASE64_STANDARD.decode(key).ok());
    let mac = Hmac::<Sha256>::new_from_slice(decoded.as_deref().unwrap_or(secret.as_bytes()));
    let mac =
        mac.expect("a key may have any length").chain_update(format!("{id}.{seconds}.{body}"));
    format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()))
}

/// Posts one event. The error leaves out the URL, which may hold a token.
async fn send(client: &Client, url: &str, secret: &str, event: &Due) -> Result<(), String> {
    let seconds = now().timestamp();
    let request = (client.post(url).header("content-type", "application/json"))
        .header("webhook-id", &event.id)
        .header("webhook-timestamp", seconds)
        .header("webhook-signature", signature(secret, &event.id, seconds, &event.body));
    let reply = request.body(event.body.clone()).send().await;
    let status = reply.map_err(|error| causes(&error.without_url()))?.status();
    if status.is_success() { Ok(()) } else { Err(format!("it answered {status}")) }
}

/// The sender of one node. In a cluster, one node at a time sends each team's events.
#[derive(Clone, Debug)]
pub struct Sender {
    pub catalog: Catalog,
    pub locks: Arc<Locks>,
}

impl Sender {
    /// Sends until it is dropped. Each team has a task, so that a slow receiver holds up no other.
    pub async fn run(self) {
        let (mut senders, mut changes) = (HashMap::new(), self.catalog.teams.changes());
        loop {
            for (team, record) in &changes.borrow_and_update().teams {
                if record.settings.webhook.is_none() {
                    senders.remove(team);
                } else if !senders.contains_key(team) {
                    let sender = tokio::spawn(self.clone().serve_webhook(team.clone()));
                    senders.insert(team.clone(), AbortOnDropHandle::new(sender));
                }
            }
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn serve_webhook(self, team: Team) {
        loop {
            if let Err(error) = self.send_if_first(&team).await {
                tracing::warn!(%team, "cannot send its events: {}", causes(&*error));
            }
            tokio::time::sleep(TRY_LOCK_EVERY).await;
        }
    }

    async fn send_if_first(
        &self,
        team: &Team,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let Some(_only_sender) = self.locks.try_lock(&format!("webhook {team}")).await? else {
            return Ok(());
        };
        let client = Client::builder().redirect(redirect::Policy::none()).timeout(ANSWER_LIMIT);
        let client = client.user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION"))).build()?;
        let catalog = &self.catalog;
        while let Some(webhook) = catalog.teams.webhook(team) {
            match &catalog.events.due(team, AT_ONCE).await?[..] {
                [] => tokio::time::sleep(LOOK_EVERY).await,
                due => self.send_all(&client, team, &webhook, due).await?,
            }
        }
        Ok(())
    }

    async fn send_all(
        &self,
        client: &Client,
        team: &Team,
        webhook: &Webhook,
        due: &[Due],
    ) -> Result<(), CatalogError> {
        let catalog = &self.catalog;
        let outcomes = match catalog.secrets.value(team, &webhook.secret).await? {
            Some(key) => join_all(due.iter().map(|it| send(client, &webhook.url, &key, it))).await,
            None => vec![Err(format!("the secret `{}` does not exist", webhook.secret)); due.len()],
        };
        if let Some(Err(why)) = outcomes.iter().find(|outcome| outcome.is_err()) {
            tracing::warn!(%team, "its webhook will be tried again: {why}");
        }
        let mut accepted = Vec::new();
        for (event, outcome) in due.iter().zip(outcomes) {
            let rest = Duration::from_secs(2_u64.saturating_pow(event.tries)).min(LONGEST_REST);
            match outcome {
                Ok(()) => accepted.push(event.id.as_str()),
                Err(_) => catalog.events.postpone(&event.id, now() + rest).await?,
            }
        }
        catalog.events.remove(&accepted).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_is_that_of_the_specifications_own_example() {
        let (secret, id) =
            ("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "msg_p5jXN8AQM9LWM0D4loKWxJek");
        let signed = signature(secret, id, 1_614_265_330, r#"{"test": 2432232314}"#);
        assert_eq!(signed, "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }
}
