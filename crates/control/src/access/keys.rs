//! Making, checking and revoking keys. A key has 160 random bits, so one quick hash protects it.

use std::time::Duration;

use aenv_types::access::{Caller, IssuedKey, Key, KeyHash, Need, NewKey, Role};
use aenv_types::{KeyId, Kind, Refusal, Team, now, random_hex};
use sha2::{Digest, Sha256};

use super::{Gate, require};
use crate::Result;

const MOST_KEYS: usize = 10_000;
const MOST_NAME_BYTES: usize = 200;
/// How long a key that is not known here waits to learn whether another gateway has made it.
const PATIENCE: Duration = Duration::from_secs(2);

fn hash_of(key: &[u8]) -> KeyHash {
    KeyHash(hex::encode(Sha256::digest(key)))
}

/// Every server gives the first key the same id, with no record of it.
fn id_of(hash: &KeyHash) -> KeyId {
    hex::encode(&Sha256::digest(&hash.0)[..10]).parse().expect("20 hexadecimal digits are an id")
}

pub(super) fn first(key: &str) -> (KeyHash, Key) {
    let hash = hash_of(key.as_bytes());
    let (id, team, name) = (id_of(&hash), Team::default(), "the first key".to_owned());
    (hash, Key { id, team, role: Role::Admin, name, created_at: None, revoked_at: None })
}

impl Gate {
    fn known(&self, id: &KeyId) -> Option<(KeyHash, Key)> {
        let first = || self.0.first.clone().filter(|(_, key)| key.id == *id);
        self.0.catalog.teams.roster().keys.get(id).cloned().or_else(first)
    }

    /// Finds a key by its id, even if it is revoked.
    pub async fn key_with_id(&self, id: &KeyId) -> Result<Option<(KeyHash, Key)>> {
        if let Some(known) = self.known(id) {
            return Ok(Some(known));
        }
        if let Ok(Ok(())) = tokio::time::timeout(PATIENCE, self.0.catalog.teams.catch_up()).await {
            return Ok(self.known(id));
        }
        let message = "the key is not known here, and the database does not answer";
        Err(Refusal::new(Kind::Unavailable, message))
    }

    /// Finds a key, even if it is revoked. Only hashes are compared, so timing reveals no key.
    pub async fn key(&self, presented: &[u8]) -> Result<Option<(KeyHash, Key)>> {
        let hash = hash_of(presented);
        Ok(self.key_with_id(&id_of(&hash)).await?.filter(|(known, _)| *known == hash))
    }

    pub fn is_key(&self, text: &[u8]) -> bool {
        self.known(&id_of(&hash_of(text))).is_some()
    }

    pub async fn add_key(&self, caller: &Caller, new: NewKey) -> Result<IssuedKey> {
        require(caller, Need::Admin)?;
        let NewKey { team, role, name } = new;
        if name.len() > MOST_NAME_BYTES || name.contains(char::is_control) {
            return Err(Refusal::invalid(format!(
                "a key's name has {MOST_NAME_BYTES} bytes at most, and no control character"
            )));
        }
        let roster = self.0.catalog.teams.roster();
        if roster.keys.values().filter(|(_, key)| key.revoked_at.is_none()).count() >= MOST_KEYS {
            let message = format!("a server has {MOST_KEYS} keys at most");
            return Err(Refusal::new(Kind::OverQuota, message).hint("revoke some"));
        }
        // Older SDKs refuse a key of any other form.
        let key = format!("e2b_{}", random_hex::<20>());
        let hash = hash_of(key.as_bytes());
        let about =
            Key { id: id_of(&hash), team, role, name, created_at: Some(now()), revoked_at: None };
        self.0.catalog.teams.put_key(&hash, &about).await?;
        Ok(IssuedKey { key, about })
    }

    /// Lists the keys by team, and then oldest first.
    pub async fn keys(&self, caller: &Caller, team: Option<&Team>) -> Result<Vec<Key>> {
        require(caller, Need::Admin)?;
        self.0.catalog.teams.catch_up().await?;
        let roster = self.0.catalog.teams.roster();
        let first = self.0.first.iter().filter(|(_, key)| !roster.keys.contains_key(&key.id));
        let mut keys =
            Vec::from_iter(first.chain(roster.keys.values()).map(|(_, key)| key.clone()));
        keys.retain(|key| team.is_none_or(|team| key.team == *team));
        keys.sort_by(|a, b| (&a.team, a.created_at).cmp(&(&b.team, b.created_at)));
        Ok(keys)
    }

    pub async fn revoke_key(&self, caller: &Caller, id: &str) -> Result<()> {
        require(caller, Need::Admin)?;
        // Without the text, which may be a key that was given in place of its id.
        let unknown = || {
            Refusal::new(Kind::NotFound, "no key has that id").hint("`aenv key list` shows the ids")
        };
        let id = id.parse().map_err(|_| unknown())?;
        let (hash, key) = self.key_with_id(&id).await?.ok_or_else(unknown)?;
        if key.id == caller.key {
            return Err(Refusal::new(Kind::Conflict, "a key cannot revoke itself")
                .hint("make another admin's key, and use that"));
        }
        let revoked = Key { revoked_at: key.revoked_at.or(Some(now())), ..key };
        Ok(self.0.catalog.teams.put_key(&hash, &revoked).await?)
    }
}
