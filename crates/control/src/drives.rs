//! Further images that a sandbox has as drives.

use aenv_catalog::TemplateKind;
use aenv_node::Hold;
use aenv_types::Manifest;
use aenv_types::agent::{DriveMount, MOST_DRIVES};
use aenv_types::sandbox::Mount;

use crate::volumes::check_path;
use crate::{Control, Refusal, Result};

/// Its root disk becomes the drive.
#[derive(Debug)]
pub enum DriveSource {
    /// Or a snapshot.
    Template(String),
    Checkpoint(String),
}

#[derive(Debug)]
pub struct DriveRequest {
    pub source: DriveSource,
    pub path: String,
    pub writable: bool,
}

impl Control {
    pub(crate) async fn check_drives(
        &self,
        requests: Vec<DriveRequest>,
        volumes: &[Mount],
    ) -> Result<(Vec<(Manifest, DriveMount)>, Vec<Hold>)> {
        if requests.len() > MOST_DRIVES {
            return Err(Refusal::invalid(format!(
                "a sandbox may have {MOST_DRIVES} drives at most"
            )));
        }
        let mut drives: Vec<(Manifest, DriveMount)> = Vec::new();
        let mut holds = Vec::new();
        for DriveRequest { source, path, writable } in requests {
            let (DriveSource::Template(name) | DriveSource::Checkpoint(name)) = &source;
            let check = async {
                let taken = volumes
                    .iter()
                    .map(|volume| &volume.path)
                    .chain(drives.iter().map(|drive| &drive.1.path));
                check_path(&path, taken.map(String::as_str)).map_err(|why| {
                    Refusal::invalid(format!("it cannot be mounted at {path:?}: {why}"))
                })?;
                let snapshot = match source {
                    DriveSource::Checkpoint(_) => self.find_checkpoint(name).await?.snapshot,
                    DriveSource::Template(_) => match self.resolve(name).await? {
                        build if build.kind == TemplateKind::Snapshot => build.snapshot.manifest.id,
                        // An image's disk was written out before its memory was saved.
                        build => {
                            return Ok((build.snapshot.manifest, DriveMount { path, writable }));
                        }
                    },
                };
                let (settled, hold) = self.node.settled_disk(self.team(), &snapshot).await?;
                holds.push(hold);
                Result::Ok((settled, DriveMount { path, writable }))
            };
            let checked =
                check.await.map_err(|refusal| refusal.cannot(format_args!("attach `{name}`")))?;
            drives.push(checked);
        }
        Ok((drives, holds))
    }
}
