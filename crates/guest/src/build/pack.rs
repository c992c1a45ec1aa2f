//! Making a bundle of the guest's own files, for `COPY --from`, bind mounts and copies.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use aenv_types::build::guest::{COPY_NAME, XATTR_PREFIX};
use aenv_types::build::{Filter, Ignore, glob};
use rustix::fs as sys;
use rustix::io::Errno;
use tar::{Builder, EntryType, Header, HeaderMode};

use super::At;
use crate::wire::{Fault, Result};
use crate::{additions, gvisor, sudo};

/// The most that Linux lists for one file, and keeps in one attribute.
const XATTR_BYTES: usize = 64 << 10;

pub enum Sources {
    /// Each name that was matched, and the file that it leads to.
    Matched(Vec<(PathBuf, PathBuf)>, Ignore),
    Whole(PathBuf),
    /// A file on any filesystem, and its name in the tar.
    Named(PathBuf, PathBuf),
    /// The upper layer of an overlay, with exact times and links.
    Changes(PathBuf),
}

impl Sources {
    /// What is not on the disk counts as missing, and so does a link that leads nowhere.
    pub fn whole(path: &str) -> Result<Self> {
        let disk = fs::metadata("/").at("read", "/")?.dev();
        let is_kept = |path: &PathBuf| {
            path.metadata().is_ok_and(|it| (it.is_file() || it.is_dir()) && is_on(disk, path, &it))
        };
        let found = fs::canonicalize(path).ok().filter(is_kept);
        let missing = || Fault::not_found(format!("'{path}' does not exist"));
        found.map(Self::Whole).ok_or_else(missing)
    }

    pub fn find(patterns: &[String], filter: &Filter) -> Result<Self> {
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
        if let Some(path) = filter.required()
            && !sources.iter().any(|(_, root)| root.join(path).symlink_metadata().is_ok())
        {
            return Err(Fault::not_found(format!("'{path}' does not exist")));
        }
        Ok(Self::Matched(sources, filter.rules()))
    }

    pub fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let top = match &self {
            Self::Changes(top) => top,
            Self::Named(_, path) if path.is_symlink() || !path.is_dir() => {
                path.parent().unwrap_or(path)
            }
            Self::Named(_, path) => path,
            _ => Path::new("/"),
        };
        let mut packer = Packer {
            tar: Builder::new(out),
            sources: &self,
            device: fs::metadata(top)?.dev(),
            links: HashMap::new(),
            buffer: vec![0; 2 * XATTR_BYTES],
            passed: Vec::new(),
        };
        let mut only =
            |name: &Path, path| packer.add(name, path).and_then(|()| packer.tar.finish());
        let matched = match &self {
            Self::Matched(matched, _) => matched,
            Self::Changes(top) => return only(".".as_ref(), top),
            Self::Whole(path) => return only(COPY_NAME.as_ref(), path),
            Self::Named(name, path) => return only(name, path),
        };
        if matched.len() > 1 || matched.iter().any(|(_, path)| path.is_dir()) {
            packer.tar.append_dir(".", "/")?;
        }
        for (name, path) in matched {
            let added = match path.is_dir() {
                true => packer.add_contents(Path::new(""), path),
                false => packer.add(name, path),
            };
            added.at("read", path).map_err(io::Error::other)?;
        }
        packer.tar.finish()
    }
}

/// Whether a file is on the filesystem `device`. In an overlay only directories have its number.
fn is_on(device: u64, path: &Path, found: &fs::Metadata) -> bool {
    let has_it = |directory: &Path| directory.metadata().is_ok_and(|it| it.dev() == device);
    found.dev() == device
        || (gvisor::is_kernel() && !found.is_dir() && path.parent().is_some_and(has_it))
}

/// A time as a PAX record has it, in which the fraction has the sign of the whole.
fn exact_time(found: &fs::Metadata) -> String {
    let nanos = i128::from(found.mtime()) * 1_000_000_000 + i128::from(found.mtime_nsec());
    let (sign, nanos) = (if nanos < 0 { "-" } else { "" }, nanos.abs());
    format!("{sign}{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000)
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
    sources: &'a Sources,
    /// The root disk's device number. Files on other devices are not the image's, and are left out.
    device: u64,
    /// The first name of each inode that has several.
    links: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
    /// The directories on the way here that are packed only if something in them is.
    passed: Vec<(PathBuf, PathBuf)>,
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
        let is_stand_in = found.is_symlink() && fs::read_link(path)? == Path::new(sudo::STAND_IN);
        if (found.file_type().is_socket() && !matches!(self.sources, Sources::Whole(_)))
            || is_stand_in
            || !is_on(self.device, path, &found)
        {
            return Ok(());
        }
        // A build leaves out what its rules exclude, and what aenv has added to the image.
        if let Sources::Matched(_, rules) = self.sources {
            let text = name.to_string_lossy();
            let is_excluded = rules.excludes(&text);
            if is_excluded || additions::is_marked(&found) {
                if found.is_dir() && (!is_excluded || rules.may_include_under(&text)) {
                    self.passed.push((name.to_owned(), path.to_owned()));
                    self.add_contents(name, path)?;
                    self.passed.pop();
                }
                return Ok(());
            }
        }
        for (name, path) in std::mem::take(&mut self.passed) {
            self.append(&name, &path, &path.symlink_metadata()?)?;
        }
        self.append(name, path, &found)?;
        if found.is_dir() { self.add_contents(name, path) } else { Ok(()) }
    }

    fn append(&mut self, name: &Path, path: &Path, found: &fs::Metadata) -> io::Result<()> {
        let is_socket = found.file_type().is_socket();
        let mut target = found.is_symlink().then(|| fs::read_link(path)).transpose()?;
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(found, HeaderMode::Complete);
        // A tar has no sockets. A copy gets each as a device, which it drops and reports.
        if is_socket {
            header.set_entry_type(EntryType::Char);
        }
        if found.is_file() && found.nlink() > 1 {
            let first =
                self.links.entry((found.dev(), found.ino())).or_insert_with(|| name.to_owned());
            if first != name {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                target = Some(first.clone());
            }
        }
        let mut records = self.xattrs(path)?;
        // The library tidies the paths that it puts in a header, and these must stay as they are.
        let exact = |path: &Path| path.as_os_str().as_encoded_bytes().to_vec();
        match self.sources {
            Sources::Changes(_) => records.push(("mtime".into(), exact_time(found).into())),
            Sources::Named(top, _) if top.file_name().is_none() => {
                records.push(("path".into(), exact(name)))
            }
            _ => {}
        }
        if matches!(self.sources, Sources::Changes(_) | Sources::Named(..)) {
            records.extend(target.as_deref().map(|it| ("linkpath".into(), exact(it))));
        }
        let name = &Path::new(".").join(name.strip_prefix("/").unwrap_or(name));
        self.tar.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        if let Some(target) = target {
            return self.tar.append_link(&mut header, name, target);
        }
        if found.is_file() {
            // The header has its length, whatever an upload does to the file meanwhile.
            let bytes = File::open(path)?.chain(io::repeat(0)).take(found.len());
            return self.tar.append_data(&mut header, name, bytes);
        }
        header.set_device_major(sys::major(found.rdev()))?;
        header.set_device_minor(sys::minor(found.rdev()))?;
        self.tar.append_data(&mut header, name, io::empty())
    }

    fn xattrs(&mut self, path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
        let (names, value) = self.buffer.split_at_mut(XATTR_BYTES);
        let length = match sys::llistxattr(path, &mut *names) {
            // gVisor shows no attributes of an image's own files.
            Err(Errno::OPNOTSUPP) => 0,
            listed => listed?,
        };
        let mut records = Vec::new();
        for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            let length = sys::lgetxattr(path, name, &mut *value)?;
            let key = format!("{XATTR_PREFIX}{}", String::from_utf8_lossy(name));
            records.push((key, value[..length].to_vec()));
        }
        Ok(records)
    }
}
