//! Teams and keys. Every server has them all in memory, so no request waits for them, and they
//! outlast an outage of the database.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_types::access::{Key, KeyHash, Quota, TeamSettings, Webhook};
use aenv_types::network::Egress;
use aenv_types::{KeyId, Team};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use crate::database::{Database, Result, Tx, decode, encode, parse, set_aside, sql};

/// How soon a server learns of a change that was made through another.
const READ_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TeamRecord {
    pub settings: TeamSettings,
    /// Its network policy as it is enforced.
    pub egress: Option<Egress>,
}

/// All teams and keys as of one moment.
#[derive(Clone, Debug, Default)]
pub struct Roster {
    revision: i64,
    /// Every key, including those that are revoked.
    pub keys: HashMap<KeyId, (KeyHash, Key)>,
    pub teams: BTreeMap<Team, TeamRecord>,
    /// A team's revision changes with its record, and in a cluster also with its secrets.
    pub team_revisions: BTreeMap<Team, i64>,
}

impl Roster {
    pub fn settings(&self, team: &Team) -> Option<&TeamSettings> {
        Some(&self.teams.get(team)?.settings)
    }

    pub fn quota(&self, team: &Team) -> Quota {
        self.settings(team).map(|settings| settings.quota).unwrap_or_default()
    }
}

#[derive(Debug, Default)]
struct Known {
    roster: watch::Sender<Arc<Roster>>,
    /// When the last read that succeeded began.
    read_at: Mutex<Option<Instant>>,
}

/// The teams and their keys.
#[derive(Clone, Debug)]
pub struct Teams {
    db: Database,
    known: Arc<Known>,
}

impl Teams {
    /// Reads them all. In a cluster, it goes on reading the changes that other servers make.
    pub(crate) async fn read(db: Database) -> Result<Self> {
        let teams = Self { db, known: Arc::default() };
        teams.read_roster().await?;
        if teams.db.is_shared() {
            teams.follow_roster();
        }
        Ok(teams)
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.known.roster.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Roster>> {
        self.known.roster.subscribe()
    }

    /// Updates the roster with all that other servers have changed so far.
    pub async fn catch_up(&self) -> Result<()> {
        if self.db.is_shared() { self.read_roster().await } else { Ok(()) }
    }

    fn follow_roster(&self) {
        let teams = self.clone();
        tokio::spawn(async move {
            // It ends with the last of the other handles.
            while Arc::strong_count(&teams.known) > 1 {
                if let Err(error) = teams.read_roster().await {
                    tracing::debug!("cannot read the teams and keys: {error}");
                }
                tokio::time::sleep(READ_EVERY).await;
            }
        });
    }

    /// Callers that come together share one read, so a flood of wrong keys takes one connection.
    async fn read_roster(&self) -> Result<()> {
        let asked = Instant::now();
        let mut read_at = self.known.read_at.lock().await;
        if read_at.is_some_and(|at| at > asked) {
            return Ok(());
        }
        let (began, old) = (Instant::now(), self.roster());
        let revision =
            sql("SELECT revision FROM roster").value(self.db.reader()).await?.unwrap_or(0);
        if revision != old.revision {
            // A database that was put back from a backup has gone back.
            let known =
                if revision > old.revision { Roster::clone(&old) } else { Roster::default() };
            let roster = Roster { revision, ..self.with_changes(known).await? };
            self.known.roster.send_replace(roster.into());
        }
        *read_at = Some(began);
        Ok(())
    }

    async fn with_changes(&self, mut roster: Roster) -> Result<Roster> {
        let teams = sql("SELECT name, revision, record FROM teams WHERE revision > $1");
        let teams: Vec<(String, i64, String)> =
            teams.bind(roster.revision).rows(self.db.reader()).await?;
        for (name, revision, record) in teams {
            let Some(team) = set_aside(parse::<Team>(&name)) else { continue };
            // What it was forbidden is not known, so it is forbidden everything.
            let shut = || TeamRecord { egress: Some(Egress::closed()), ..TeamRecord::default() };
            let record = set_aside(decode(&name, &record)).unwrap_or_else(shut);
            roster.teams.insert(team.clone(), record);
            roster.team_revisions.insert(team, revision);
        }
        let keys = sql("SELECT id, hash, record FROM api_keys WHERE revision > $1");
        let keys: Vec<(String, String, String)> =
            keys.bind(roster.revision).rows(self.db.reader()).await?;
        for (id, hash, record) in keys {
            if let Some(key) = set_aside(decode::<Key>(&id, &record)) {
                roster.keys.insert(key.id.clone(), (KeyHash(hash), key));
            }
        }
        Ok(roster)
    }

    /// Adds or replaces a key, and makes its team if that is new.
    pub async fn put_key(&self, hash: &KeyHash, key: &Key) -> Result<()> {
        let mut tx = self.db.begin().await?;
        let revision = next_revision(&mut tx).await?;
        let team = sql(
            "INSERT INTO teams (name, revision, record) VALUES ($1, $2, '{}') ON CONFLICT DO NOTHING",
        );
        team.bind(&key.team).bind(revision).run(&mut tx).await?;
        let put = sql("INSERT INTO api_keys (id, hash, revision, record) VALUES ($1, $2, $3, $4)
             ON CONFLICT (id) DO UPDATE SET revision = $3, record = $4");
        put.bind(&key.id).bind(&hash.0).bind(revision).bind(encode(key)).run(&mut tx).await?;
        self.commit_roster(tx).await
    }

    pub async fn put(&self, team: &Team, record: &TeamRecord) -> Result<()> {
        let mut tx = self.db.begin().await?;
        let revision = next_revision(&mut tx).await?;
        let put = sql("INSERT INTO teams (name, revision, record) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO UPDATE SET revision = $2, record = $3");
        put.bind(team).bind(revision).bind(encode(record)).run(&mut tx).await?;
        self.commit_roster(tx).await
    }

    /// Commits in a task of its own, so that a dropped request cannot leave a revoked key in force.
    async fn commit_roster(&self, tx: Tx) -> Result<()> {
        let teams = self.clone();
        let committed = tokio::spawn(async move {
            tx.commit().await?;
            teams.read_roster().await?;
            teams.db.sync().await
        });
        committed.await.map_err(|error| sqlx::Error::Io(error.into()))?
    }

    pub fn webhook(&self, team: &Team) -> Option<Webhook> {
        self.roster().settings(team)?.webhook.clone()
    }
}

/// The row stays locked until the commit, so revisions become visible in order.
async fn next_revision(tx: &mut Tx) -> Result<i64> {
    let next = sql("UPDATE roster SET revision = revision + 1 RETURNING revision");
    Ok(next.value(tx).await?.ok_or(sqlx::Error::RowNotFound)?)
}

/// Has the other nodes of a cluster give the team's running sandboxes its secrets again.
pub(crate) async fn secrets_changed(tx: &mut Tx, team: &Team) -> Result<()> {
    if tx.is_shared() {
        let revision = next_revision(tx).await?;
        let touch = sql("UPDATE teams SET revision = $1 WHERE name = $2");
        touch.bind(revision).bind(team).run(tx).await?;
    }
    Ok(())
}
