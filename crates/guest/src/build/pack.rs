//! Making a bundle of the guest's own files, for `COPY --from`, bind mounts and copies.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use aenv_types::build::glob;
use aenv_types::build::guest::{COPY_NAME, XATTR_PREFIX};
use rustix::fs as sys;
use tar::{Builder, EntryType, Header, HeaderMode};

use super::At;
use crate::wire::{Fault, Result};

/// The most that Linux lists for one file, and keeps in one attribute.
const XATTR_BYTES: usize = 64 << 10;

pub enum Sources {
    /// Each name that was matched, and the file that it leads to.
    Matched(Vec<(PathBuf, PathBuf)>),
    Whole(PathBuf),
}

impl Sources {
    /// What is not on the disk counts as missing, and so does a link that leads nowhere.
    pub fn whole(path: &str) -> Result<Self> {
        let disk = fs::metadata("/").at("read", "/")?.dev();
        let is_kept = |it: fs::Metadata| it.dev() == disk && (it.is_file() || it.is_dir());
        let found = fs::canonicalize(path).ok().filter(|it| it.metadata().is_ok_and(is_kept));
        let missing = || Fault::not_found(format!("'{path}' does not exist"));
        found.map(Self::Whole).ok_or_else(missing)
    }

    pub fn find(patterns: &[String]) -> Result<Self> {
        let mut sources = Vec::new();
        for pattern in patterns {
            let found = matching(pattern);
            if found.is_empty() && !glob::is_pattern(pattern) {
                return Err(Fault::not_found(format!("'{pattern}' does not exist")));
            }
            for path in found {
                let name = path.file_name().unwrap_or_default().into();
                sources.push((name, fs::canonicalize(&path).unwrap_or(path)));
            }
        }
        Ok(Self::Matched(sources))
    }

    pub fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let device = fs::metadata("/")?.dev();
        let (links, buffer) = (HashMap::new(), vec![0; 2 * XATTR_BYTES]);
        let marks_sockets = matches!(self, Self::Whole(_));
        let mut packer = Packer { tar: Builder::new(out), device, links, buffer, marks_sockets };
        let matched = match self {
            Self::Matched(matched) => matched,
            Self::Whole(path) => {
                return packer.add(COPY_NAME.as_ref(), &path).and_then(|()| packer.tar.finish());
            }
        };
        if matched.len() > 1 || matched.iter().any(|(_, path)| path.is_dir()) {
            packer.tar.append_dir(".", "/")?;
        }
        for (name, path) in &matched {
            let added = match path.is_dir() {
                true => packer.add_contents(Path::new(""), path),
                false => packer.add(name, path),
            };
            added.at("read", path).map_err(io::Error::other)?;
        }
        packer.tar.finish()
    }
}

fn matching(pattern: &str) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::from("/")];
    for part in pattern.split('/').filter(|part| !part.is_empty()) {
        let inside = |directory: PathBuf| {
            let exact = directory.join(part);
            if exact.symlink_metadata().is_ok() {
                return vec![exact];
            }
            let mut found = children(&directory).unwrap_or_default();
            found.retain(|name| glob::matches(part, &name.to_string_lossy()));
            found.into_iter().map(|name| directory.join(name)).collect()
        };
        paths = paths.into_iter().flat_map(inside).collect();
    }
    paths
}

fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let names = fs::read_dir(directory)?.map(|entry| Ok(PathBuf::from(entry?.file_name())));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| directory.join(name) != Path::new("/lost+found"));
    names.sort();
    Ok(names)
}

struct Packer<'a> {
    tar: Builder<&'a mut dyn Write>,
    /// The root disk's device number. Files on other devices are not the image's, and are left out.
    device: u64,
    /// The first name of each inode that has several.
    links: HashMap<u64, PathBuf>,
    buffer: Vec<u8>,
    /// A tar has no sockets. A copy gets each as a device, which it drops and reports.
    marks_sockets: bool,
}

impl Packer<'_> {
    fn add_contents(&mut self, name: &Path, directory: &Path) -> io::Result<()> {
        if fs::metadata(directory)?.dev() != self.device {
            return Ok(());
        }
        let children = children(directory)?;
        children.iter().try_for_each(|child| self.add(&name.join(child), &directory.join(child)))
    }

    fn add(&mut self, name: &Path, path: &Path) -> io::Result<()> {
        let found = path.symlink_metadata()?;
        let is_socket = found.file_type().is_socket();
        if (is_socket && !self.marks_sockets) || found.dev() != self.device {
            return Ok(());
        }
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(&found, HeaderMode::Complete);
        if is_socket {
            header.set_entry_type(EntryType::Char);
        }
        if found.is_file() && found.nlink() > 1 {
            match self.links.entry(found.ino()) {
                Entry::Occupied(first) if first.get() != name => {
                    header.set_entry_type(EntryType::Link);
                    header.set_size(0);
                    return self.tar.append_link(&mut header, name, first.get());
                }
                first => drop(first.or_insert_with(|| name.to_owned())),
            }
        }
        self.add_xattrs(path)?;
        if found.is_symlink() {
            return self.tar.append_link(&mut header, name, fs::read_link(path)?);
        }
        if found.is_file() {
            return self.tar.append_data(&mut header, name, File::open(path)?);
        }
        header.set_device_major(sys::major(found.rdev()))?;
        header.set_device_minor(sys::minor(found.rdev()))?;
        self.tar.append_data(&mut header, name, io::empty())?;
        if found.is_dir() { self.add_contents(name, path) } else { Ok(()) }
    }

    fn add_xattrs(&mut self, path: &Path) -> io::Result<()> {
        let (names, value) = self.buffer.split_at_mut(XATTR_BYTES);
        let length = sys::llistxattr(path, &mut *names)?;
        let mut records = Vec::new();
        for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            let length = sys::lgetxattr(path, name, &mut *value)?;
            let key = format!("{XATTR_PREFIX}{}", String::from_utf8_lossy(name));
            records.push((key, value[..length].to_vec()));
        }
        self.tar.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))
    }
}
