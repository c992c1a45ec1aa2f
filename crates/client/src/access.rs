//! Keys, teams and the audit log.

use aenv_types::access::{
    AuditEntry, CallerInfo, IssuedKey, Key, NewKey, TeamSettings, TeamStatus,
};
use aenv_types::e2b::TemplateUpdate;
use aenv_types::{Team, Time};
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Result};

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
        Ok(self.get::<CallerInfo>("/aenv/v1/caller").await?.team)
    }

    pub async fn create_key(&self, new: &NewKey) -> Result<IssuedKey> {
        self.post("/aenv/v1/keys", new).await
    }

    pub async fn keys(&self, team: Option<&Team>) -> Result<Vec<Key>> {
        let request = self.keyed(Method::GET, "/aenv/v1/keys").query(&[("team", team)]);
        self.ask(request).await
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &format!("/aenv/v1/keys/{}", encode(id)))).await
    }

    pub async fn teams(&self) -> Result<Vec<TeamStatus>> {
        self.get("/aenv/v1/teams").await
    }

    pub async fn team(&self, team: &Team) -> Result<TeamStatus> {
        self.get(&format!("/aenv/v1/teams/{team}")).await
    }

    /// Replaces all of a team's settings.
    pub async fn set_team(&self, team: &Team, settings: &TeamSettings) -> Result<()> {
        let request = self.keyed(Method::PUT, &format!("/aenv/v1/teams/{team}"));
        self.send(request.json(settings)).await.map(drop)
    }

    /// The newest entries, at most so many.
    pub async fn audit(&self, filter: &AuditFilter, most: usize) -> Result<Vec<AuditEntry>> {
        let since = filter.since.map(|since| since.to_rfc3339());
        let query = [
            ("team", filter.team.as_ref().map(Team::as_str)),
            ("key", filter.key.as_deref()),
            ("since", since.as_deref()),
        ];
        self.first_pages("/aenv/v1/audit", &query, most).await
    }

    pub async fn share_template(&self, name: &str, shared: bool) -> Result<()> {
        let request = self.keyed(Method::PATCH, &format!("/v2/templates/{}", encode(name)));
        self.send(request.json(&TemplateUpdate { public: Some(shared) })).await.map(drop)
    }
}
