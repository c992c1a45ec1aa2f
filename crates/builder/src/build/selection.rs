//! The part of an archive that one step names, and the bundles that carry it into a guest.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use aenv_store::Scratch;
use aenv_types::build::{Filter, glob};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use super::archive::{Archive, ArchiveError, Member, Result};
use super::calls::Bundle;

/// The most symbolic links that one path may go through, as in Linux.
const MOST_LINKS: usize = 40;

#[derive(Clone, Debug)]
pub struct Selection {
    archive: Arc<Archive>,
    /// Each name that was matched, and the member that it leads to.
    roots: Vec<(PathBuf, PathBuf)>,
    filter: Filter,
}

impl Archive {
    /// Selects sources as Docker does: links are followed, though never out of the context, and a
    /// pattern may match nothing.
    pub fn select(self: &Arc<Self>, patterns: &[String], filter: Filter) -> Result<Selection> {
        let mut roots = Vec::new();
        for pattern in patterns {
            let found = self.matching(pattern);
            if found.is_empty() && !glob::is_pattern(pattern) {
                return Err(ArchiveError::Missing(pattern.clone()));
            }
            roots.extend(found);
        }
        if let Some(path) = filter.required()
            && !roots.iter().any(|(_, root)| self.members.contains_key(&root.join(path)))
        {
            return Err(ArchiveError::Missing(path.to_owned()));
        }
        Ok(Selection { archive: Arc::clone(self), roots, filter })
    }

    /// Selects a source as E2B does. Its SDKs send only what matched, so this takes all under the
    /// part before the first pattern, and a link stays a link.
    pub fn select_matched(self: &Arc<Self>, source: &str) -> Result<Selection> {
        let mut path = PathBuf::new();
        for part in source.split(['/', '\\']) {
            match part {
                "" | "." => {}
                ".." => drop(path.pop()),
                _ if self.members.contains_key(&path.join(part)) => path.push(part),
                _ if glob::is_pattern(part) || part.contains('{') => break,
                _ => return Err(ArchiveError::Missing(source.to_owned())),
            }
        }
        let name = path.file_name().unwrap_or_default().into();
        Ok(Selection::of(Arc::clone(self), name, path))
    }

    fn matching(&self, pattern: &str) -> Vec<(PathBuf, PathBuf)> {
        let mut found = vec![(PathBuf::new(), PathBuf::new())];
        for part in pattern.split('/').filter(|part| !part.is_empty()) {
            let mut next = Vec::new();
            for (_, directory) in &found {
                let mut names = vec![Path::new(part)];
                if glob::is_pattern(part) && !self.members.contains_key(&directory.join(part)) {
                    names = self.under(directory).map(|(name, _)| name).collect();
                    names.retain(|name| {
                        name.iter().count() == 1 && glob::matches(part, &name.to_string_lossy())
                    });
                }
                let follow = |name: &Path| {
                    let mut links = MOST_LINKS;
                    let target = self.follow(directory.clone(), name, &mut links);
                    // A link that leads nowhere is copied as it is.
                    let itself =
                        || Some(directory.join(name)).filter(|p| self.members.contains_key(p));
                    Some((name.to_owned(), target.or_else(itself)?))
                };
                next.extend(names.into_iter().filter_map(follow));
            }
            found = next;
        }
        found
    }

    fn follow(&self, mut here: PathBuf, path: &Path, links: &mut usize) -> Option<PathBuf> {
        for part in path.components() {
            match part {
                Component::RootDir => here.clear(),
                Component::ParentDir => drop(here.pop()),
                Component::Normal(name) => match self.members.get(&here.join(name))? {
                    Some(link) if link.kind.is_symlink() => {
                        *links = links.checked_sub(1)?;
                        here = self.follow(here, &link.target, links)?;
                    }
                    _ => here.push(name),
                },
                _ => {}
            }
        }
        Some(here)
    }

    /// Everything in a directory, by its path from there.
    fn under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, Option<&'a Member>)> {
        let later = self.members.range(path.to_owned()..).skip(1);
        later
            .map_while(move |(full, member)| Some((full.strip_prefix(path).ok()?, member.as_ref())))
    }

    fn file(&self, path: &Path) -> Option<&Member> {
        self.members.get(path)?.as_ref().filter(|member| !member.kind.is_dir())
    }
}

impl Selection {
    pub(super) fn of(archive: Arc<Archive>, name: PathBuf, path: PathBuf) -> Self {
        Self { archive, roots: vec![(name, path)], filter: Filter::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.roots.is_empty()
    }

    fn is_tree(&self) -> bool {
        self.roots.len() > 1 || self.roots.iter().any(|(_, path)| self.archive.file(path).is_none())
    }

    /// What the filter takes, with the directories that lead there.
    fn members(&self) -> Vec<(&Path, &Member)> {
        let mut members = Vec::from_iter(self.roots.iter().flat_map(|(name, path)| {
            let file = self.archive.file(path).map(|file| (name.as_path(), file));
            let contents = self.archive.under(path).filter_map(|(name, m)| Some((name, m?)));
            file.into_iter().chain(contents)
        }));
        if self.filter != Filter::default() {
            let (rules, names) = (self.filter.rules(), members.iter().map(|(name, _)| *name));
            let taken = names.filter(|name| !rules.excludes(&name.to_string_lossy()));
            let kept: HashSet<_> = taken.flat_map(Path::ancestors).collect();
            members.retain(|(name, _)| kept.contains(name));
        }
        members
    }

    /// A hash of the names, modes and contents. As under Docker, times do not count.
    pub(super) fn digest(&self) -> String {
        let mut all = Sha256::new_with_prefix([u8::from(self.is_tree())]);
        for (name, Member { kind, mode, device, target, xattrs, digest, .. }) in self.members() {
            all.update(format!("{name:?} {kind:?} {mode} {device:?} {target:?} {xattrs:?}"));
            all.update(digest);
        }
        hex::encode(all.finalize())
    }

    /// Packs the selection in `scratch`. With `unpacks`, each tar among the sources is unpacked.
    pub(super) fn bundles(&self, unpacks: bool, scratch: &Scratch) -> Result<Vec<Bundle>> {
        let spool = |selection: &Self, is_tree, keeps_owners| {
            selection.spool(is_tree, keeps_owners, scratch).map_err(ArchiveError::Spool)
        };
        if !unpacks {
            return Ok(vec![Bundle::Spooled(spool(self, self.is_tree(), false)?)]);
        }
        let bundle = |root: &(PathBuf, PathBuf)| match self.archive.file(&root.1) {
            Some(file) if self.archive.is_tar(file) => {
                let archive = Arc::new(Archive::read(self.archive.contents(file), scratch)?);
                spool(&Self::of(archive, PathBuf::new(), PathBuf::new()), true, true)
                    .map(Bundle::Unpacked)
            }
            _ => spool(&Self { roots: vec![root.clone()], ..self.clone() }, self.is_tree(), false)
                .map(Bundle::Spooled),
        };
        self.roots.iter().map(bundle).collect()
    }

    fn spool(&self, is_tree: bool, keeps_owners: bool, scratch: &Scratch) -> io::Result<File> {
        let mut spool = scratch.file()?;
        let mut tar = Builder::new(BufWriter::with_capacity(1 << 18, &mut spool));
        if is_tree {
            tar.append_data(&mut header(EntryType::Directory, 0, 0), ".", io::empty())?;
        }
        let mut first_names = HashMap::new();
        for (name, member) in self.members() {
            let mut header = header(member.kind, member.mode, member.size);
            let (uid, gid) = if keeps_owners { member.owner } else { (0, 0) };
            header.set_uid(uid);
            header.set_gid(gid);
            header.set_mtime(member.time);
            header.set_device_major(member.device.0)?;
            header.set_device_minor(member.device.1)?;
            let (first, named) = *first_names.entry(member.number).or_insert((name, member));
            // A file that two sources lead to is copied twice, and not linked.
            if member.kind.is_file() && first != name && !std::ptr::eq(named, member) {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                tar.append_link(&mut header, name, first)?;
                continue;
            }
            let xattrs = member.xattrs.iter().map(|(name, value)| (&**name, &**value));
            tar.append_pax_extensions(xattrs)?;
            if member.kind.is_symlink() {
                tar.append_link(&mut header, name, &member.target)?;
            } else {
                tar.append_data(&mut header, name, self.archive.contents(member))?;
            }
        }
        tar.into_inner()?.flush()?;
        spool.file.rewind().map(|()| spool.file)
    }
}

/// The tar header of a file that belongs to root.
pub(super) fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}
