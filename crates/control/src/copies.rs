//! Copying files from a sandbox or a checkpoint into another sandbox.

use std::path::{Component, Path};
use std::sync::Arc;

use aenv_builder::{Builder, CopyError};
use aenv_node::InspectError;
use aenv_types::Refusal;
use aenv_types::copy::{Copied, CopyPath, CopyRequest, CopySource, MOST_PATHS};

use crate::Result;
use crate::cluster::Cluster;
use crate::jobs::{Job, Jobs};
use crate::sandboxes::Sandboxes;

/// A sandbox that is captured again at once may let go of the snapshot before it is read.
const TRIES: u32 = 3;
const MOST_PATH_BYTES: usize = 4096;

fn check(paths: &[CopyPath]) -> Result<()> {
    if !(1..=MOST_PATHS).contains(&paths.len()) {
        return Err(Refusal::invalid(format!("name 1 to {MOST_PATHS} paths")));
    }
    for text in paths.iter().flat_map(|it| [&it.path, it.destination()]) {
        let path = Path::new(text);
        let is_plain = path.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
        if !path.is_absolute() || !is_plain || text.contains('\0') || text.len() > MOST_PATH_BYTES {
            let message = format!("{text:.200?} is not an absolute path with no `..`");
            return Err(Refusal::invalid(message));
        }
    }
    for (at, this) in paths.iter().map(|it| Path::new(it.destination())).enumerate() {
        if this.parent().is_none() {
            let refusal = Refusal::invalid("`/` cannot be replaced");
            return Err(refusal.hint("give another path as `to`"));
        }
        let mut earlier = paths[..at].iter().map(|it| Path::new(it.destination()));
        if let Some(other) = earlier.find(|it| it.starts_with(this) || this.starts_with(it)) {
            return Err(Refusal::invalid(format!("{other:?} and {this:?} overlap")));
        }
    }
    Ok(())
}

subject! {
    /// Copies files into the caller's sandboxes.
    pub struct Copies { jobs: Jobs, sandboxes: Sandboxes, builder: Arc<Builder>, cluster: Cluster }
}

impl Copies {
    pub async fn copy(&self, id: &str, CopyRequest { from, paths }: CopyRequest) -> Result<Copied> {
        check(&paths)?;
        let (to, _slot) = (self.sandboxes.wake(id).await?, self.jobs.begin(Job::Transfer)?);
        let (CopySource::Sandbox(name) | CopySource::Checkpoint(name)) = &from;
        let mut tries = 0;
        loop {
            tries += 1;
            let snapshot = match &from {
                CopySource::Checkpoint(id) => self.find_checkpoint(id).await?.snapshot,
                CopySource::Sandbox(id) => {
                    let capture = async |id| self.cluster.capture(&id).await;
                    self.sandboxes.on(id, "copy from", capture).await?
                }
            };
            match self.builder.copier.copy(self.team(), &snapshot, &to, &paths).await {
                Err(CopyError::Source(InspectError::Gone)) if tries < TRIES => {}
                copied => {
                    let action = format_args!("copy from {name} into sandbox {id}");
                    let refusal = |error| match error {
                        CopyError::Write(_) => Refusal::midway(error),
                        _ => error.into(),
                    };
                    return copied.map_err(|error| refusal(error).cannot(action));
                }
            }
        }
    }
}
