//! What clients are told about a file.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use chrono::{DateTime, SecondsFormat};
use serde::Serialize;

use super::metadata::{self, Metadata};
use crate::accounts::Accounts;

/// The years 1 to 9999, outside which protobuf refuses a timestamp.
const EARLIEST: i64 = -62_135_596_800;
const LATEST: i64 = 253_402_300_799;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    /// The type of the file, or of a link's target. Devices, sockets and pipes have none.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    path: String,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_symlink: bool,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

impl Entry {
    pub fn read(path: &Path, accounts: &Accounts) -> io::Result<Self> {
        let own = fs::symlink_metadata(path)?;
        let target = if own.is_symlink() { fs::metadata(path).ok() } else { None };
        let followed = target.as_ref().unwrap_or(&own);
        let kind = match followed.mode() & libc::S_IFMT {
            libc::S_IFREG => Some("FILE_TYPE_FILE"),
            libc::S_IFDIR => Some("FILE_TYPE_DIRECTORY"),
            libc::S_IFLNK => Some("FILE_TYPE_SYMLINK"),
            _ => None,
        };
        let link = own.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link()));
        let nanos = u32::try_from(own.mtime_nsec()).unwrap_or(0);
        let seconds = own.mtime().clamp(EARLIEST, LATEST);
        let modified = DateTime::from_timestamp(seconds, nanos).unwrap_or_default();
        Ok(Self {
            name: name(path),
            kind,
            path: path.to_string_lossy().into_owned(),
            size: own.len().to_string(),
            mode: followed.mode() & 0o777,
            permissions: permissions(own.mode()),
            owner: accounts.user_name(own.uid()),
            group: accounts.group_name(own.gid()),
            modified_time: modified.to_rfc3339_opts(SecondsFormat::AutoSi, true),
            symlink_target: link.and_then(Result::ok).map(|to| to.to_string_lossy().into_owned()),
            is_symlink: own.is_symlink(),
            metadata: metadata::read(path),
        })
    }

    /// Whether the entry is a directory itself, and not a link to one.
    pub fn is_directory(&self) -> bool {
        self.permissions.starts_with('d')
    }
}

pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// Formats a mode as `ls -l` does.
fn permissions(mode: u32) -> String {
    let mut text = String::from(match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        _ => '-',
    });
    for (shift, special, letter) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let bits = mode >> shift;
        text.push(if bits & 4 != 0 { 'r' } else { '-' });
        text.push(if bits & 2 != 0 { 'w' } else { '-' });
        text.push(match (mode & special != 0, bits & 1 != 0) {
            (true, true) => letter,
            (true, false) => letter.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    text
}
