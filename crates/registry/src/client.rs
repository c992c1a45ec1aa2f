//! The client and its settings: which mirror or registry is asked, and how often it is retried.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_types::pull::Credentials;
use parking_lot::Mutex;
use reqwest::Url;

use crate::documents::Manifests;
use crate::endpoint::{Endpoint, Site};
use crate::transport::Pools;
use crate::{Allowed, Mirror, RegistryError, Repository, Result};

const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A node goes through far more repositories than it reads at once.
const MOST_ENDPOINTS: usize = 4096;

/// A client of registries. Its clones share connections, tokens and signed locations.
#[derive(Clone)]
pub struct Client {
    pools: Arc<Pools>,
    endpoints: Arc<Mutex<HashMap<Site, Arc<Endpoint>>>>,
    pub(crate) manifests: Arc<Manifests>,
    pub(crate) patience: Duration,
    logins: Option<PathBuf>,
}

impl Default for Client {
    fn default() -> Self {
        Self::with_patience(PATIENCE)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("patience", &self.patience).finish_non_exhaustive()
    }
}

impl Client {
    /// Makes a client that gives up on a blob after about this long, in place of 30 s.
    pub fn with_patience(patience: Duration) -> Self {
        Self {
            pools: Arc::default(),
            endpoints: Arc::default(),
            manifests: Arc::default(),
            patience,
            logins: None,
        }
    }

    /// Pulls with the logins of this Docker configuration too, from registries and from mirrors.
    #[must_use]
    pub fn with_logins(self, logins: Option<PathBuf>) -> Self {
        Self { logins, ..self }
    }

    pub(crate) fn endpoint(&self, site: Site) -> Result<Arc<Endpoint>> {
        let mut known = self.endpoints.lock();
        if let Some(endpoint) = known.get(&site) {
            return Ok(Arc::clone(endpoint));
        }
        if known.len() >= MOST_ENDPOINTS {
            known.retain(|_, endpoint| Arc::strong_count(endpoint) > 1);
        }
        let endpoint = Arc::new(Endpoint::new(site.clone(), Arc::clone(&self.pools))?);
        known.insert(site, Arc::clone(&endpoint));
        Ok(endpoint)
    }

    /// Each repository's mirrors, and then its registry: with the user's login, and then the operator's.
    pub(crate) fn places(&self, repositories: &[Repository]) -> Result<Places> {
        let sites = repositories.iter().flat_map(|repository| {
            let mirrors = repository.mirrors.iter().map(|mirror| Site::mirror(repository, mirror));
            let own = Site::registry(repository, "pull");
            let operators = (own.login.is_some() && self.logins.is_some())
                .then(|| Site { login: None, ..own.clone() });
            mirrors.chain([own]).chain(operators)
        });
        let endpoints =
            sites.map(|site| self.endpoint(Site { logins: self.logins.clone(), ..site }));
        Ok(Places { endpoints: endpoints.collect::<Result<_>>()?, while_busy: self.patience })
    }
}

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

    /// Whether `registry` is this machine, a bare address or a name without a domain, and the
    /// operator has not listed it.
    pub fn may_be_internal(&self, registry: &str) -> bool {
        let Ok(url) = Url::parse(&format!("https://{registry}")) else { return true };
        let names = [registry, url.host_str().unwrap_or(registry)];
        let names_it = |entry: &String| names.iter().any(|name| entry.eq_ignore_ascii_case(name));
        let is_named = self.insecure.iter().any(names_it)
            || self.allowed.iter().any(|allowed| allowed.has_host(registry));
        !is_named
            && url.domain().is_none_or(|name| !name.contains('.') || name.ends_with(".localhost"))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Places {
    pub endpoints: Vec<Arc<Endpoint>>,
    /// How long to retry a registry that answers that it is busy, however hasty the caller is.
    pub while_busy: Duration,
}

impl Places {
    /// Returns the first success of `ask`, and retries while some place may yet recover.
    pub async fn first<T, F: Future<Output = Result<T>>>(
        &self,
        name: &str,
        patience: Duration,
        ask: impl Fn(Arc<Endpoint>) -> F,
    ) -> Result<T> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let mut order: Vec<_> = self.endpoints.iter().map(Arc::clone).enumerate().collect();
            // What a tag means must not depend on who failed last.
            if name.contains(':') {
                order.sort_by_cached_key(|(_, endpoint)| endpoint.failed_recently(name));
            }
            let mut failures = Vec::new();
            for (at, endpoint) in order {
                let outcome = ask(Arc::clone(&endpoint)).await;
                endpoint.note(name, outcome.as_ref().err());
                match outcome {
                    Ok(answer) => return Ok(answer),
                    Err(error) => failures.push(((endpoint.site.is_mirror(), at), error)),
                }
            }
            failures.sort_by_key(|(rank, _)| *rank);
            let error = combine(failures.into_iter().map(|(_, error)| error));
            let (asked, patience) = match error.busy_for() {
                Some(asked) => (asked, patience.max(self.while_busy)),
                None => (Duration::ZERO, patience),
            };
            if !error.is_transient() || start.elapsed() + asked + pause > patience {
                return Err(error);
            }
            // Guests that failed together should not all come back together.
            let [spread] = aenv_types::random_bytes();
            tokio::time::sleep(asked + pause * (256 + u32::from(spread)) / 512).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

fn combine(mut failures: impl Iterator<Item = RegistryError>) -> RegistryError {
    let own = failures.next().unwrap_or(RegistryError::Nowhere);
    match failures.collect::<Vec<_>>() {
        others if others.is_empty() => own,
        others => RegistryError::Everywhere { own: own.into(), others },
    }
}
