//! File operations whose errors name the file, and whose results survive a loss of power.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}", path.display())]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    source: io::Error,
}

pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, FileError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, FileError> {
        self.map_err(|source| FileError { action, path: path.to_owned(), source: source.into() })
    }
}

/// Makes a directory that anyone may read, whatever the umask. One that exists keeps its mode.
pub(crate) fn make_dir(dir: &Path) -> Result<(), FileError> {
    if dir.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(dir).at("create", dir)?;
    set_mode(dir, 0o755)
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<(), FileError> {
    fs::set_permissions(path, Permissions::from_mode(mode)).at("set the mode of", path)
}

/// Keeps other processes that lock `dir` waiting until the result is dropped.
pub(crate) fn lock(dir: &Path) -> Result<File, FileError> {
    let handle = File::open(dir).at("open", dir)?;
    handle.lock().at("lock", dir)?;
    Ok(handle)
}

pub(crate) fn sync(path: &Path) -> Result<(), FileError> {
    File::open(path).and_then(|file| file.sync_all()).at("sync", path)
}

/// Replaces a file in one step with one that anyone may read.
pub(crate) fn publish(path: &Path, bytes: &[u8]) -> Result<(), FileError> {
    let dir = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(dir).at("create a file in", dir)?;
    file.write_all(bytes).and_then(|()| file.as_file().sync_all()).at("write", path)?;
    set_mode(file.path(), 0o644)?;
    file.persist(path).at("write", path)?;
    sync(dir)
}

/// Removes the entries of `dir` whose names are `stale`.
pub(crate) fn sweep(dir: &Path, stale: impl Fn(&str) -> bool) -> Result<(), FileError> {
    for entry in fs::read_dir(dir).at("list", dir)? {
        let entry = entry.at("list", dir)?;
        if entry.file_name().to_str().is_some_and(&stale) {
            let path = entry.path();
            let is_dir = entry.file_type().at("inspect", &path)?.is_dir();
            if is_dir { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }
                .at("remove", &path)?;
        }
    }
    Ok(())
}
