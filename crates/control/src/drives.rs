//! Further images that a sandbox has as drives.

use aenv_catalog::TemplateKind;
use aenv_types::Manifest;
use aenv_types::agent::{DriveMount, MOST_DRIVES};
use aenv_types::sandbox::Mount;

use crate::volumes::check_path;
use crate::{Control, Refusal, Result};

#[derive(Debug)]
pub struct DriveRequest {
    /// A template or a snapshot, whose root disk becomes the drive.
    pub template: String,
    pub path: String,
    pub writable: bool,
}

impl Control {
    pub(crate) async fn check_drives(
        &self,
        requests: Vec<DriveRequest>,
        volumes: &[Mount],
    ) -> Result<Vec<(Manifest, DriveMount)>> {
        if requests.len() > MOST_DRIVES {
            return Err(Refusal::invalid(format!(
                "a sandbox may have {MOST_DRIVES} drives at most"
            )));
        }
        let mut drives: Vec<(Manifest, DriveMount)> = Vec::new();
        for DriveRequest { template, path, writable } in requests {
            let check = async {
                let taken = volumes
                    .iter()
                    .map(|volume| &volume.path)
                    .chain(drives.iter().map(|drive| &drive.1.path));
                check_path(&path, taken.map(String::as_str)).map_err(|why| {
                    Refusal::invalid(format!("it cannot be mounted at {path:?}: {why}"))
                })?;
                let build = self.resolve(&template).await?;
                if build.kind == TemplateKind::Snapshot && build.snapshot.manifest.memory.is_some()
                {
                    return Err(Refusal::invalid(
                        "some of that snapshot's files may be in its memory alone",
                    )
                    .hint("take it with `memory: false`"));
                }
                Ok((build.snapshot.manifest, DriveMount { path, writable }))
            };
            let checked = check
                .await
                .map_err(|refusal| refusal.cannot(format_args!("attach `{template}`")))?;
            drives.push(checked);
        }
        Ok(drives)
    }
}
