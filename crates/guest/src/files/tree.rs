//! Looking at and rearranging the directory tree. All of it blocks.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::entry::Entry;
use crate::context::Caller;
use crate::links::Act;
use crate::wire::{Fault, Result};

fn entry(caller: &Caller<'_>, path: &Path) -> Result<Entry> {
    Entry::read(path, &caller.accounts).map_err(|error| Fault::io("stat", path, &error))
}

pub fn stat(caller: &Caller<'_>, path: &str) -> Result<Entry> {
    entry(caller, &caller.resolve(path)?)
}

pub fn make_dir(caller: &Caller<'_>, path: &str) -> Result<Entry> {
    let path = caller.resolve(path)?;
    if path.is_dir() {
        return Err(Fault::already_exists(format!("directory already exists: {}", path.display())));
    }
    caller.make_dirs(&path)?;
    entry(caller, &path)
}

pub fn rename(caller: &Caller<'_>, source: &str, destination: &str) -> Result<Entry> {
    let (source, destination) = (caller.resolve(source)?, caller.resolve(destination)?);
    // First, so that a move that cannot happen makes no directories.
    fs::symlink_metadata(&source).map_err(|error| Fault::io("move", &source, &error))?;
    caller.make_dirs(destination.parent().unwrap_or(&destination))?;
    let place = |path| caller.follow(path, Act::Rename);
    let moved =
        place(&source).and_then(|from| fs::rename(from.name(), place(&destination)?.name()));
    moved.map_err(|error| match error.kind() {
        ErrorKind::NotADirectory => Fault::not_a_directory(&destination),
        _ => Fault::io(&format!("move '{}' to", source.display()), &destination, &error),
    })?;
    entry(caller, &destination)
}

pub fn remove(caller: &Caller<'_>, path: &str) -> Result<()> {
    let path = caller.resolve(path)?;
    let removed = caller.follow(&path, Act::Rename).and_then(|place| {
        match fs::symlink_metadata(place.name())?.is_dir() {
            true => fs::remove_dir_all(place.name()),
            false => fs::remove_file(place.name()),
        }
    });
    match removed {
        Err(error) if !is_gone(&error) => Err(Fault::io("remove", &path, &error)),
        _ => Ok(()),
    }
}

/// Lists a directory depth first, in the order of the names. No link below it is followed.
pub fn list(caller: &Caller<'_>, path: &str, depth: u32) -> Result<Vec<Entry>> {
    let dir = caller.resolve(path)?;
    require_directory(&dir)?;
    let mut entries = Vec::new();
    let mut stack = vec![children(&dir)?];
    while let Some(siblings) = stack.last_mut() {
        let Some(path) = siblings.pop() else {
            stack.pop();
            continue;
        };
        let entry = match Entry::read(&path, &caller.accounts) {
            Err(error) if is_gone(&error) => continue,
            entry => entry.map_err(|error| Fault::io("stat", &path, &error))?,
        };
        if entry.is_directory() && stack.len() < depth as usize {
            stack.push(children(&path)?);
        }
        entries.push(entry);
    }
    Ok(entries)
}

/// Lists a directory's entries in reverse order of their names.
fn children(dir: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(dir).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = match listing {
        Err(error) if is_gone(&error) => Vec::new(),
        paths => paths.map_err(|error| Fault::io("list", dir, &error))?,
    };
    paths.sort_unstable_by(|a, b| b.as_os_str().cmp(a.as_os_str()));
    Ok(paths)
}

pub fn require_directory(path: &Path) -> Result<()> {
    let found = fs::metadata(path).map_err(|error| Fault::io("open", path, &error))?;
    if found.is_dir() { Ok(()) } else { Err(Fault::not_a_directory(path)) }
}

/// Refuses what a transfer could wait on for ever, or would wrongly give a new owner.
pub fn require_file(path: &Path, found: &fs::Metadata) -> Result<()> {
    let problem = if found.is_dir() { "is a directory" } else { "is not a regular file" };
    match found.is_file() {
        true => Ok(()),
        false => Err(Fault::invalid(format!("path '{}' {problem}", path.display()))),
    }
}

pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
