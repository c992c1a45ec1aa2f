//! Keys, teams and the audit log.

use aenv_types::access::{AUDIT_PATH, CALLER_PATH, KEYS_PATH, TEAMS_PATH};
use aenv_types::access::{IssuedKey, Key, NewKey, TeamSettings, TeamStatus};
use aenv_types::{Team, Time};
use reqwest::Method;
use serde_json::{Value, json};

use crate::client::encode;
use crate::{Client, Error, Result, reply};

/// The default matches every entry.
#[derive(Clone, Debug, Default)]
pub struct AuditFilter {
    pub team: Option<Team>,
    /// A key's id.
    pub key: Option<String>,
    pub since: Option<Time>,
}

impl Client {
    /// The team that its requests act within.
    pub async fn own_team(&self) -> Result<Team> {
        let (_, caller) = self.request(Method::GET, CALLER_PATH, None).await?;
        reply::text(&caller, "team")?.parse().map_err(Error::reply)
    }

    pub async fn create_key(&self, new: &NewKey) -> Result<IssuedKey> {
        reply::json(self.send(self.keyed(Method::POST, KEYS_PATH).json(new)).await?).await
    }

    pub async fn keys(&self, team: Option<&Team>) -> Result<Vec<Key>> {
        let request = self.keyed(Method::GET, KEYS_PATH).query(&[("team", team)]);
        reply::json(self.send(request).await?).await
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.request(Method::DELETE, &format!("{KEYS_PATH}/{}", encode(id)), None).await.map(drop)
    }

    pub async fn teams(&self) -> Result<Vec<TeamStatus>> {
        reply::json(self.send(self.keyed(Method::GET, TEAMS_PATH)).await?).await
    }

    pub async fn team(&self, team: &Team) -> Result<TeamStatus> {
        reply::json(self.send(self.keyed(Method::GET, &format!("{TEAMS_PATH}/{team}"))).await?)
            .await
    }

    /// Replaces all of them.
    pub async fn set_team(&self, team: &Team, settings: &TeamSettings) -> Result<()> {
        let request = self.keyed(Method::PUT, &format!("{TEAMS_PATH}/{team}"));
        self.send(request.json(settings)).await.map(drop)
    }

    /// The newest entries, at most so many.
    pub async fn audit(&self, filter: &AuditFilter, most: usize) -> Result<Vec<Value>> {
        let since = filter.since.map(|since| since.to_rfc3339());
        let query = [
            ("team", filter.team.as_ref().map(Team::as_str)),
            ("key", filter.key.as_deref()),
            ("since", since.as_deref()),
        ];
        self.first_pages(AUDIT_PATH, &query, most).await
    }

    pub async fn share_template(&self, name: &str, shared: bool) -> Result<()> {
        let (path, body) = (format!("/v2/templates/{}", encode(name)), json!({"public": shared}));
        self.request(Method::PATCH, &path, Some(&body)).await.map(drop)
    }
}
