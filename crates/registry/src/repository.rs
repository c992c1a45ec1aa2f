//! Where images and blobs are, in a form that can be stored and given to another process.

use aenv_types::pull::Credentials;
use serde::{Deserialize, Serialize};

use crate::{Client, Mirror};

pub const DOCKER_HUB: &str = "docker.io";
/// Each one is a further request when a blob has gone for good.
const MOST_REPOSITORIES: usize = 4;

/// How the operator wants registries reached.
#[derive(Clone, Debug, Default)]
pub struct Registries {
    /// Hosts, with a port or without, that may speak plain HTTP or show any certificate.
    pub insecure: Vec<String>,
    pub mirrors: Vec<Mirror>,
    pub client: Client,
}

impl Registries {
    pub fn repository(&self, registry: &str, name: &str, login: Option<Credentials>) -> Repository {
        let mirrors = self.mirrors.iter().filter(|mirror| mirror.registry == registry);
        Repository {
            registry: registry.to_owned(),
            name: name.to_owned(),
            mirrors: mirrors.cloned().collect(),
            insecure: self.insecure.clone(),
            login,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repository {
    /// A host, with its port if it has one.
    pub registry: String,
    pub name: String,
    /// Asked in order, before the registry.
    pub mirrors: Vec<Mirror>,
    /// As in [`Registries::insecure`].
    pub insecure: Vec<String>,
    /// For the registry and its token service. No mirror sees it.
    pub login: Option<Credentials>,
}

/// All that it takes to read a blob later. Serialised, it holds passwords.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteBlob {
    pub digest: String,
    pub size: u64,
    /// Those that are known to have it, the latest first.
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
