//! Making and finding the containers of one run.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use aenv_client::{Client, SandboxFilter, StatusCode};
use aenv_types::SandboxId;
use aenv_types::e2b::{Listed, NewSandbox, Status};
use aenv_types::runs::RUN_KEY;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;

use crate::Size;
use crate::container::{Container, Note, State};
use crate::error::{Error, Result, patiently};
use crate::images::Image;
use crate::spec::Spec;

/// The metadata key of a container's name.
const NAME_KEY: &str = "container";
const LOOKUPS_AT_ONCE: usize = 16;

#[derive(Debug)]
pub struct Containers {
    client: Client,
    pub run: String,
    size: Size,
    /// Those that are running or that a request is using. Any other is read from the server again.
    in_use: Mutex<HashMap<String, Weak<Container>>>,
    /// The names of the containers that are being created.
    claimed: Mutex<HashSet<String>>,
}

struct Claim<'a>(&'a Mutex<HashSet<String>>, &'a str);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.lock().remove(self.1);
    }
}

/// A fork inherits its parent's metadata, but not its name or its ports.
fn is_fork(sandbox: &Listed) -> bool {
    sandbox.tree_id != sandbox.identity.sandbox_id
}

fn no_such(text: &str) -> Error {
    Error::missing(format!("No such container: {text}"))
}

impl Containers {
    pub fn new(client: Client, run: String, size: Size) -> Self {
        Self { client, run, size, in_use: Mutex::default(), claimed: Mutex::default() }
    }

    /// Gives the container's id, and warnings.
    pub async fn create(
        &self,
        name: Option<&str>,
        spec: Spec,
        image: &Image,
    ) -> Result<(String, Vec<String>)> {
        let (size, warnings) = spec.size(self.size)?;
        let _claim = match name {
            Some(name) => Some(self.claim(name).await?),
            None => None,
        };
        let mut metadata = BTreeMap::from([(RUN_KEY.to_owned(), self.run.clone())]);
        metadata.extend(name.map(|name| (NAME_KEY.to_owned(), name.to_owned())));
        let note = Note { spec, state: State::default() };
        let new = NewSandbox {
            metadata: Some(metadata),
            note: Some(json!(note).to_string()),
            ..note.spec.sandbox(size)
        };
        let sandbox = patiently(|| self.client.create(&image.info.name, &new)).await?;
        let directory = &note.spec.config.working_dir;
        if !directory.is_empty()
            && let Err(error) = sandbox.files(Some("0")).make_dir(directory).await
        {
            sandbox.kill().await?;
            return Err(error.into());
        }
        Ok((sandbox.id().to_owned(), warnings))
    }

    async fn claim<'a>(&'a self, name: &'a str) -> Result<Claim<'a>> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(is_plain) {
            return Err(Error::invalid(format!(
                "invalid container name {name:?}: only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
            )));
        }
        let taken = || {
            Error::conflict(format!("Conflict. The container name \"/{name}\" is already in use."))
        };
        if !self.claimed.lock().insert(name.to_owned()) {
            return Err(taken());
        }
        let claim = Claim(&self.claimed, name);
        self.named(name).await?.map_or(Ok(claim), |_| Err(taken()))
    }

    async fn sandboxes(&self, name: Option<&str>) -> Result<Vec<Listed>> {
        let pairs = [(RUN_KEY, &*self.run)].into_iter().chain(name.map(|name| (NAME_KEY, name)));
        let metadata = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        let filter = SandboxFilter { metadata, ..SandboxFilter::default() };
        Ok(patiently(|| self.client.sandboxes(&filter)).await?)
    }

    async fn named(&self, name: &str) -> Result<Option<String>> {
        let found = self.sandboxes(Some(name)).await?.into_iter().find(|it| !is_fork(it));
        Ok(found.map(|it| it.identity.sandbox_id))
    }

    /// Like [`Self::find`], but it does not ask the server about a container that is being watched.
    /// So it misses a pause that was not made through this engine.
    pub async fn find_running(&self, text: &str) -> Result<Arc<Container>> {
        let watched = {
            let in_use = self.in_use.lock();
            let named = || in_use.values().filter_map(Weak::upgrade).find(|it| it.name == text);
            in_use.get(text).and_then(Weak::upgrade).or_else(named)
        };
        match watched.filter(|it| it.check_running().is_ok()) {
            Some(container) => Ok(container),
            None => self.find(text).await,
        }
    }

    /// `text` is an id, a name, or the start of an id.
    pub async fn find(&self, text: &str) -> Result<Arc<Container>> {
        let text = text.trim_start_matches('/');
        if text.parse::<SandboxId>().is_ok()
            && let Some(container) = self.get(text).await?
        {
            return Ok(container);
        }
        let mut ids = Vec::from_iter(self.named(text).await?);
        if ids.is_empty() && !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric()) {
            ids.extend(self.sandboxes(None).await?.into_iter().map(|it| it.identity.sandbox_id));
            ids.retain(|id| id.starts_with(text));
        }
        match &ids[..] {
            [] => Err(no_such(text)),
            [id] => self.get(id).await?.ok_or_else(|| no_such(text)),
            _ => Err(Error::invalid(format!("the ids of several containers start with {text}"))),
        }
    }

    /// All of them, the newest first.
    pub async fn list(&self) -> Result<Vec<Arc<Container>>> {
        let ids = self.sandboxes(None).await?.into_iter().map(|it| it.identity.sandbox_id);
        let found = stream::iter(ids)
            .map(|id| async move { self.get(&id).await })
            .buffered(LOOKUPS_AT_ONCE);
        let mut all = Vec::from_iter(found.try_collect::<Vec<_>>().await?.into_iter().flatten());
        all.sort_by_key(|it| std::cmp::Reverse(it.spec.created));
        Ok(all)
    }

    /// It fails for a sandbox that a fault of the platform has ended.
    async fn get(&self, id: &str) -> Result<Option<Arc<Container>>> {
        let (sandbox, detail) =
            match patiently(|| self.client.described(id)).await.map_err(Error::from) {
                Err(error) if error.status == StatusCode::NOT_FOUND => return Ok(None),
                found => found?,
            };
        let listed = detail.listed;
        let note = detail.note.filter(|_| listed.metadata.get(RUN_KEY) == Some(&self.run));
        let Some(mut note) = note.and_then(|note| serde_json::from_str::<Note>(&note).ok()) else {
            return Ok(None);
        };
        let mut in_use = self.in_use.lock();
        let container = in_use.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let mut name = listed.metadata.get(NAME_KEY).map_or(id, String::as_str);
            if is_fork(&listed) {
                (name, note.state.ports, note.spec.host.port_bindings) =
                    (id, Vec::new(), BTreeMap::new());
            }
            let container = Container::of(sandbox, name.to_owned(), note);
            in_use.retain(|_, other| other.strong_count() > 0);
            in_use.insert(id.to_owned(), Arc::downgrade(&container));
            container
        });
        container.is_paused.store(listed.state == Status::Paused, Relaxed);
        Ok(Some(container))
    }
}
