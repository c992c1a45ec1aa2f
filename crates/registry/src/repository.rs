//! Where images and blobs are, in a form that can be stored and given to another process.

use aenv_types::pull::Credentials;
use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::{Allowed, Client, Mirror};

pub const DOCKER_HUB: &str = "docker.io";
/// Each one is a further request when a blob has gone for good.
const MOST_REPOSITORIES: usize = 4;

/// How the operator wants registries reached.
#[derive(Clone, Debug, Default)]
pub struct Registries {
    /// Hosts, with a port or without, that may speak plain HTTP or show any certificate.
    pub insecure: Vec<String>,
    pub mirrors: Vec<Mirror>,
    /// If there are any, the only ones that images are pulled from and pushed to.
    pub allowed: Vec<Allowed>,
    /// The further hosts that those may name, for a token or for a blob.
    pub redirects: Vec<Allowed>,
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
            reach: self.allowed.iter().chain(&self.redirects).cloned().collect(),
            login,
        }
    }

    /// Whether it is this machine, a bare address or a name without a domain, which the operator
    /// has not named.
    pub fn may_be_internal(&self, registry: &str) -> bool {
        let Ok(url) = Url::parse(&format!("https://{registry}")) else { return true };
        let names_it = |entry: &String| {
            [Some(registry), url.host_str()]
                .iter()
                .flatten()
                .any(|it| entry.eq_ignore_ascii_case(it))
        };
        let is_named = self.insecure.iter().any(names_it)
            || self.allowed.iter().any(|allowed| allowed.has_host(registry));
        !is_named
            && url.domain().is_none_or(|name| !name.contains('.') || name.ends_with(".localhost"))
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
    /// If there are any, the only other hosts that the registry may name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reach: Vec<Allowed>,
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
