//! Keys, teams and the audit log.

use aenv_types::access::{
    AUDIT_PATH, AuditEntry, CALLER_PATH, CallerInfo, IssuedKey, KEYS_PATH, Key, NewKey, TEAMS_PATH,
    TeamSettings, TeamStatus,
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
        Ok(self.get::<CallerInfo>(CALLER_PATH).await?.team)
    }

    pub async fn create_key(&self, new: &NewKey) -> Result<IssuedKey> {
        self.post(KEYS_PATH, new).await
    }

    pub async fn keys(&self, team: Option<&Team>) -> Result<Vec<Key>> {
        let request = self.keyed(Method::GET, KEYS_PATH).query(&[("team", team)]);
        self.ask(request).await
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &format!("{KEYS_PATH}/{}", encode(id)))).await
    }

    pub async fn teams(&self) -> Result<Vec<TeamStatus>> {
        self.get(TEAMS_PATH).await
    }

    pub async fn team(&self, team: &Team) -> Result<TeamStatus> {
        self.get(&format!("{TEAMS_PATH}/{team}")).await
    }

    /// Replaces all of them.
    pub async fn set_team(&self, team: &Team, settings: &TeamSettings) -> Result<()> {
        let request = self.keyed(Method::PUT, &format!("{TEAMS_PATH}/{team}"));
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
        self.first_pages(AUDIT_PATH, &query, most).await
    }

    pub async fn share_template(&self, name: &str, shared: bool) -> Result<()> {
        let request = self.keyed(Method::PATCH, &format!("/v2/templates/{}", encode(name)));
        self.send(request.json(&TemplateUpdate { public: Some(shared) })).await.map(drop)
    }
}
