//! Copying files from a sandbox or a checkpoint into another sandbox.

use std::path::{Component, Path};
use std::time::Duration;

use aenv_cluster::Call;
use aenv_node::{CommandError, CopyError, InspectError, Keep};
use aenv_types::copy::{Copied, CopyPath, CopyRequest, CopySource, MOST_PATHS};
use aenv_types::{SandboxId, SnapshotId};

use crate::busy::Job;
use crate::{Control, Kind, Plane, Refusal, Result};

const FRESH: Duration = Duration::from_secs(1);
const CAPTURE_LIMIT: Duration = Duration::from_secs(600);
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
            return Err(Refusal::invalid(format!(
                "{text:.200?} is not an absolute path with no `..`"
            )));
        }
    }
    for (at, this) in paths.iter().map(|it| Path::new(it.destination())).enumerate() {
        if this.parent().is_none() {
            return Err(
                Refusal::invalid("`/` cannot be replaced").hint("give another path as `to`")
            );
        }
        let mut earlier = paths[..at].iter().map(|it| Path::new(it.destination()));
        if let Some(other) = earlier.find(|it| it.starts_with(this) || this.starts_with(it)) {
            return Err(Refusal::invalid(format!("{other:?} and {this:?} overlap")));
        }
    }
    Ok(())
}

impl Plane {
    /// For this node or another member of the cluster.
    pub async fn capture_here(&self, id: &SandboxId) -> Result<SnapshotId> {
        Ok(self.node.snapshot(id, Keep::Everything).await?.manifest.id.clone())
    }

    async fn capture(&self, id: &SandboxId) -> Result<SnapshotId> {
        let Some(fleet) = &self.fleet else { return self.capture_here(id).await };
        fleet.read(FRESH).await?;
        let (_, owner) = self.catalog.owners.of(id).await?.ok_or(CommandError::NotFound)?;
        let node = owner.and_then(|owner| fleet.members().get(&owner).cloned());
        let node = node.ok_or_else(|| Refusal::new(Kind::Down, "its node is down"))?;
        let answer = fleet.ask(&node, &Call::Capture(id.clone()), CAPTURE_LIMIT).await;
        answer.unwrap_or_else(|error| Err(Refusal { may_have_acted: false, ..node.silent(&error) }))
    }
}

impl Control {
    pub async fn copy(&self, id: &str, CopyRequest { from, paths }: CopyRequest) -> Result<Copied> {
        check(&paths)?;
        let (to, _place) = (self.wake(id).await?, self.begin(Job::Transfer)?);
        let (CopySource::Sandbox(name) | CopySource::Checkpoint(name)) = &from;
        let mut tries = 0;
        loop {
            tries += 1;
            let snapshot = match &from {
                CopySource::Checkpoint(id) => self.find_checkpoint(id).await?.snapshot,
                CopySource::Sandbox(id) => {
                    self.on(id, "copy from", async |id| self.plane.capture(&id).await).await?
                }
            };
            match self.node.copy_paths(self.team(), &snapshot, &to, &paths).await {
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
