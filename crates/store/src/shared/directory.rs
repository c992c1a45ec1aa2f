//! Objects as files on a shared filesystem.
//!
//! Each call runs on a thread that the caller can give up on, as a mount can hang for good.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_types::random_hex;
use bytes::Bytes;

use super::BLOBS;
use super::objects::{Draft, Got, Object, ObjectError, Objects, Part, Try};
use crate::chunk::in_memory;
use crate::error::is_full;
use crate::local::remove_if_there;

const DRAFTS: &str = "drafts";
/// A draft that has not been written to for this long has lost its writer.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(super) struct Directory(pub(super) Arc<Path>);

impl Directory {
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Try<T> {
        let root = Arc::clone(&self.0);
        Box::pin(async move {
            let done = tokio::task::spawn_blocking(move || work(&root)).await;
            done.map_err(io::Error::other).flatten().map_err(|error| match error.kind() {
                ErrorKind::NotFound => ObjectError::NotFound,
                ErrorKind::PermissionDenied
                | ErrorKind::ReadOnlyFilesystem
                | ErrorKind::NotADirectory => ObjectError::Refused(error.to_string()),
                _ if is_full(&error) => ObjectError::Full(error.to_string()),
                _ => ObjectError::Failed(error.to_string()),
            })
        })
    }
}

fn draft_path(root: &Path, token: &str) -> PathBuf {
    root.join(DRAFTS).join(token)
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Writes a draft, and has `name_it` give it its name.
fn write(
    root: &Path,
    name: &str,
    bytes: &[u8],
    name_it: impl FnOnce(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let (draft, path) = (draft_path(root, &random_hex::<16>()), root.join(name));
    let written = create(&draft).and_then(|mut file| {
        file.write_all(bytes)?;
        file.sync_all()?;
        name_it(&draft, &path)?;
        sync_parent(&path)
    });
    written.and(remove_if_there(&draft))
}

fn list(dir: &Path) -> io::Result<Vec<Object>> {
    let mut objects = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let metadata = match entry.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            metadata => metadata?,
        };
        let name = entry.file_name().to_string_lossy().into_owned();
        objects.push(Object { name, size: metadata.len(), modified: metadata.modified()? });
    }
    Ok(objects)
}

impl Objects for Directory {
    fn get(&self, name: &str, part: Part) -> Try<Got> {
        let name = name.to_owned();
        self.run(move |root| {
            let file = File::open(root.join(name))?;
            let size = file.metadata()?.len();
            let range = match part {
                Part::Range(range) => range.start.min(size)..range.end.min(size),
                Part::End(length) => size.saturating_sub(length)..size,
            };
            let mut bytes = vec![0; in_memory(range.end - range.start)];
            file.read_exact_at(&mut bytes, range.start)?;
            Ok(Got { bytes: bytes.into(), object_size: size })
        })
    }

    fn put(&self, name: &str, bytes: Bytes) -> Try<()> {
        let name = name.to_owned();
        self.run(move |root| write(root, &name, &bytes, |draft, path| fs::rename(draft, path)))
    }

    fn initialise(&self, name: &str, bytes: Bytes) -> Try<()> {
        let name = name.to_owned();
        self.run(move |root| {
            for dir in [root, &root.join(BLOBS), &root.join(DRAFTS)] {
                match DirBuilder::new().mode(0o700).create(dir) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    made => made?,
                }
            }
            sync_parent(root)?;
            write(root, &name, &bytes, |draft, path| match fs::hard_link(draft, path) {
                // Some shared filesystems have no hard links.
                Err(_) if !path.try_exists()? => fs::rename(draft, path),
                _ => Ok(()),
            })
        })
    }

    fn begin(&self, name: &str) -> Try<Draft> {
        let draft = Draft { name: name.to_owned(), token: random_hex::<16>() };
        self.run(move |root| create(&draft_path(root, &draft.token)).map(|_| draft))
    }

    fn put_part(&self, draft: &Draft, _: usize, offset: u64, bytes: Bytes) -> Try<String> {
        let token = draft.token.clone();
        self.run(move |root| {
            let file = File::options().write(true).open(draft_path(root, &token))?;
            file.write_all_at(&bytes, offset)?;
            // Now, as a failed writeback may not be reported to a later descriptor.
            file.sync_all().map(|()| String::new())
        })
    }

    fn complete(&self, draft: &Draft, _: Vec<String>) -> Try<()> {
        let Draft { name, token } = draft.clone();
        self.run(move |root| {
            fs::rename(draft_path(root, &token), root.join(&name))?;
            sync_parent(&root.join(name))
        })
    }

    fn abort(&self, draft: &Draft) -> Try<()> {
        let token = draft.token.clone();
        self.run(move |root| remove_if_there(&draft_path(root, &token)))
    }

    fn delete(&self, names: Vec<String>) -> Try<()> {
        self.run(move |root| {
            // In a filesystem that is not mounted, everything would seem to be deleted.
            fs::metadata(root.join(BLOBS))?;
            names.iter().try_for_each(|name| remove_if_there(&root.join(name)))
        })
    }

    /// Whoever lists the store is collecting, so this also deletes abandoned drafts.
    fn list(&self, dir: &str) -> Try<Vec<Object>> {
        let dir = dir.to_owned();
        self.run(move |root| {
            for draft in list(&root.join(DRAFTS))? {
                if draft.modified.elapsed().is_ok_and(|age| age > ABANDONED) {
                    remove_if_there(&draft_path(root, &draft.name))?;
                }
            }
            list(&root.join(dir))
        })
    }
}
