//! Where images and blobs are, in a form that can be stored and given to another process.

use aenv_types::pull::Credentials;
use serde::{Deserialize, Serialize};

use crate::{Allowed, Mirror};

/// Each repository costs a further request when a blob has gone for good.
const MOST_REPOSITORIES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repository {
    /// A host, with its port if it has one.
    pub registry: String,
    pub name: String,
    /// The mirrors are asked in order, before the registry.
    pub mirrors: Vec<Mirror>,
    /// Hosts, with a port or without, that may speak plain HTTP or show any certificate.
    pub insecure: Vec<String>,
    /// If there are any, the only other hosts that the registry may name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reach: Vec<Allowed>,
    /// The login is sent to the registry and its token service, and never to a mirror.
    pub login: Option<Credentials>,
}

/// All that it takes to read a blob later. Serialised, it holds passwords.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteBlob {
    pub digest: String,
    pub size: u64,
    /// The repositories that are known to have the blob, the latest first.
    pub repositories: Vec<Repository>,
}

impl RemoteBlob {
    /// Keeps the other repositories of `older`, as images that share a blob are deleted one by one.
    #[must_use]
    pub fn with_fallbacks_from(mut self, older: &Self) -> Self {
        for old in older.repositories.iter().filter(|_| older.digest == self.digest) {
            let same = |new: &Repository| (&new.registry, &new.name) == (&old.registry, &old.name);
            if self.repositories.len() < MOST_REPOSITORIES && !self.repositories.iter().any(same) {
                self.repositories.push(old.clone());
            }
        }
        self
    }
}
