//! Volumes: directories that outlive the sandboxes that mount them.

use std::path::Path;
use std::sync::Arc;

use aenv_catalog::{Volume, VolumeRemoval};
use aenv_node::Host;
use aenv_types::e2b::VolumeMount;
use aenv_types::sandbox::Mount;
use aenv_types::{Kind, Refusal, random_hex};
use aenv_volumes::{ContentError, VolumeError, VolumePath};

use crate::Result;

const MOST_NAME_CHARS: usize = 128;
const MOST_MOUNTS: usize = 16;
const MOST_PATH_BYTES: usize = 1024;
const MOST_SANDBOXES_NAMED: usize = 10;
/// The guest's kernel and agent need these as they are.
const RESERVED: [&str; 5] = ["/dev", "/proc", "/sys", "/lib/modules", "/usr/lib/modules"];

/// The files of one volume.
#[derive(Clone, Debug)]
pub struct Content(Arc<aenv_volumes::Volume>);

impl Content {
    /// Refuses the next `bytes` of an upload if the host or the team has no room for them.
    pub fn admit(&self, bytes: usize) -> Result<()> {
        Ok(self.0.admit(bytes as u64).map_err(ContentError::from)?)
    }

    /// Runs `work` on a thread that may block, and says in a refusal what could not be done.
    pub async fn at<T: Send + 'static>(
        &self,
        action: &str,
        path: &str,
        work: impl FnOnce(&aenv_volumes::Volume, &VolumePath) -> std::result::Result<T, ContentError>
        + Send
        + 'static,
    ) -> Result<T> {
        let (volume, parsed) = (Arc::clone(&self.0), path.parse());
        let done = blocking(move || work(&volume, &parsed?)).await;
        done.map_err(|refusal| refusal.cannot(format_args!("{action} {path:?}")))
    }
}

async fn blocking<T: Send + 'static, E: Into<Refusal> + Send + 'static>(
    work: impl FnOnce() -> std::result::Result<T, E> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(crashed)?.map_err(Into::into)
}

fn crashed(error: tokio::task::JoinError) -> Refusal {
    Refusal::new(Kind::Fault, error.to_string())
}

fn not_found(id: &str) -> Refusal {
    Refusal::new(Kind::NotFound, format!("the volume {id:?} does not exist"))
}

/// The volumes of every team. Callers must check access themselves, as by a volume's own token.
#[derive(Clone, Debug)]
pub struct AllVolumes {
    pub(crate) host: Arc<Host>,
}

impl AllVolumes {
    pub async fn volume(&self, id: &str) -> Result<Volume> {
        let parsed = id.parse().map_err(|_| not_found(id))?;
        self.host.config.catalog.volumes.get(&parsed).await?.ok_or_else(|| not_found(id))
    }

    pub async fn content(&self, volume: Volume) -> Result<Content> {
        let opened = self.on_disk(move |volumes| volumes.for_team(&volume.team).volume(&volume.id));
        Ok(Content(Arc::new(opened.await?)))
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&aenv_volumes::Volumes) -> std::result::Result<T, VolumeError>
        + Send
        + 'static,
    ) -> Result<T> {
        self.check_volumes()?;
        let volumes = self.host.config.volumes.clone();
        blocking(move || work(&volumes)).await
    }

    fn check_volumes(&self) -> Result<()> {
        if self.host.config.storage.lacks_volumes {
            let message = "this cluster has no volumes, as its nodes share no directory for them";
            let hint = "give every node --volumes with one directory on a shared filesystem";
            return Err(Refusal::invalid(message).hint(hint));
        }
        Ok(())
    }
}

subject! {
    /// The volumes of the caller's team.
    pub struct Volumes { all_volumes: AllVolumes }
}

impl Volumes {
    pub async fn add_volume(&self, name: String) -> Result<Volume> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        if !(1..=MOST_NAME_CHARS).contains(&name.len()) || !name.chars().all(allowed) {
            return Err(Refusal::invalid(format!("{name:?} cannot be a volume's name"))
                .hint(format!("it has up to {MOST_NAME_CHARS} letters, digits, `_` and `-`")));
        }
        // A task of its own, here and below: a dropped request must not leave files unrecorded.
        let control = self.clone();
        let added = tokio::spawn(async move {
            let id = control.all_volumes.on_disk(aenv_volumes::Volumes::create).await?;
            let volume =
                Volume { id, team: control.team().clone(), name, token: random_hex::<32>() };
            let added = control.catalog.volumes.add(&volume).await;
            if let Ok(true) = added {
                control.catalog.sync().await?;
                return Ok(volume);
            }
            control.all_volumes.on_disk(move |volumes| volumes.delete(&volume.id)).await?;
            added?;
            let message = format!("the volume `{}` already exists", volume.name);
            Err(Refusal::new(Kind::Conflict, message))
        });
        added.await.map_err(crashed)?
    }

    pub async fn volume(&self, id: &str) -> Result<Volume> {
        let volume = self.all_volumes.volume(id).await?;
        if volume.team == *self.team() { Ok(volume) } else { Err(not_found(id)) }
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        Ok(self.catalog.volumes.list(self.team()).await?)
    }

    pub async fn delete_volume(&self, id: &str) -> Result<()> {
        let (Volume { id, name, .. }, control) = (self.volume(id).await?, self.clone());
        let deleted = tokio::spawn(async move {
            match control.catalog.volumes.remove(&id).await? {
                VolumeRemoval::Removed => {
                    control.catalog.sync().await?;
                    control.all_volumes.on_disk(move |volumes| volumes.delete(&id)).await
                }
                VolumeRemoval::NotFound => Err(not_found(id.as_str())),
                VolumeRemoval::MountedBy(all) => {
                    let named = all.iter().take(MOST_SANDBOXES_NAMED).map(|id| id.as_str());
                    let mut who = named.collect::<Vec<_>>().join(", ");
                    if all.len() > MOST_SANDBOXES_NAMED {
                        who += &format!(" and {} more", all.len() - MOST_SANDBOXES_NAMED);
                    }
                    Err(Refusal::new(Kind::Conflict, format!("it is mounted by sandbox {who}"))
                        .cannot(format_args!("delete the volume `{name}`"))
                        .hint("delete the sandboxes that mount it first, paused ones too"))
                }
            }
        });
        deleted.await.map_err(crashed)?
    }

    pub(crate) async fn check_mounts(&self, requests: Vec<VolumeMount>) -> Result<Vec<Mount>> {
        if requests.len() > MOST_MOUNTS {
            return Err(Refusal::invalid(format!("a sandbox has {MOST_MOUNTS} mounts at most")));
        }
        let mut mounts: Vec<Mount> = Vec::new();
        for VolumeMount { name, path } in requests {
            check_path(&path, mounts.iter().map(|mount| mount.path.as_str())).map_err(|why| {
                Refusal::invalid(format!("a volume cannot be mounted at {path:?}: {why}"))
            })?;
            self.all_volumes.check_volumes()?;
            let unknown = || Refusal { kind: Kind::Invalid, ..not_found(&name) };
            let volume =
                self.catalog.volumes.named(self.team(), &name).await?.ok_or_else(unknown)?;
            mounts.push(Mount { volume: volume.id, name, path });
        }
        Ok(mounts)
    }
}

pub(crate) fn check_path<'a>(
    path: &str,
    taken: impl Iterator<Item = &'a str>,
) -> std::result::Result<(), String> {
    if !path.starts_with('/') {
        return Err("the path is not absolute".into());
    }
    if path.len() > MOST_PATH_BYTES || path.contains(char::is_control) {
        return Err(format!("a path has {MOST_PATH_BYTES} bytes at most and no control character"));
    }
    if path.split('/').any(|name| matches!(name, "." | "..")) {
        return Err("the path has `.` or `..` in it".into());
    }
    let overlaps =
        |other: &&str| Path::new(path).starts_with(other) || Path::new(other).starts_with(path);
    taken.chain(RESERVED).find(overlaps).map_or(Ok(()), |other| Err(format!("it overlaps {other}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_needs_a_plain_path_of_its_own() {
        let check = |path| check_path(path, ["/mnt/a"].into_iter());
        for good in ["/data", "/mnt/ab", "/devices", "/home/user/my data/"] {
            assert_eq!(check(good), Ok(()), "{good}");
        }
        for bad in ["", "data", "/", "//proc/1", "/a/../dev", "/a\0", "/mnt", "/mnt/a/", "/mnt/a/b"]
        {
            assert!(check(bad).is_err(), "{bad}");
        }
    }
}
