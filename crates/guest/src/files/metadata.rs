//! A client's own keys and values on a file, kept as extended attributes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use hyper::HeaderMap;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, flistxattr, fremovexattr, fsetxattr, getxattr, listxattr};

use crate::wire::{Fault, Result};

const HEADER_PREFIX: &str = "x-metadata-";
const NAMESPACE: &str = "user.e2b.";
const KEY_LIMIT: usize = 255 - NAMESPACE.len();
const TOTAL_LIMIT: usize = 4096;
/// The kernel's limit on a value and on a list of names.
const XATTR_LIMIT: usize = 64 << 10;

pub type Metadata = BTreeMap<String, String>;

pub fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let invalid = |cause: String| Fault::invalid(format!("invalid metadata: {cause}"));
    let (mut metadata, mut total) = (Metadata::new(), 0);
    for name in headers.keys() {
        let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else { continue };
        if key.is_empty() || key.len() > KEY_LIMIT {
            return Err(invalid(format!("a key must have 1 to {KEY_LIMIT} bytes")));
        }
        let value = headers[name].to_str().ok().filter(|value| !value.contains('\t'));
        let value = value.ok_or_else(|| invalid(format!("'{key}' is not printable ASCII")))?;
        total += NAMESPACE.len() + key.len() + value.len();
        metadata.insert(key.to_owned(), value.to_owned());
    }
    if total > TOTAL_LIMIT {
        return Err(invalid(format!("it has {total} bytes, and the limit is {TOTAL_LIMIT}")));
    }
    Ok(metadata)
}

/// A file whose attributes cannot be read has none.
pub fn read(path: &Path) -> Metadata {
    let mut names = Vec::with_capacity(XATTR_LIMIT);
    let _ = listxattr(path, spare_capacity(&mut names));
    let pair = |name: &str| {
        let mut value = Vec::with_capacity(XATTR_LIMIT);
        getxattr(path, name, spare_capacity(&mut value)).ok()?;
        Some((name[NAMESPACE.len()..].to_owned(), String::from_utf8_lossy(&value).into_owned()))
    };
    ours(&names).filter_map(pair).collect()
}

pub fn replace(file: &File, metadata: &Metadata) -> io::Result<()> {
    let mut names = Vec::with_capacity(XATTR_LIMIT);
    let _ = flistxattr(file, spare_capacity(&mut names));
    for name in ours(&names) {
        fremovexattr(file, name)?;
    }
    for (key, value) in metadata {
        fsetxattr(file, format!("{NAMESPACE}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

fn ours(names: &[u8]) -> impl Iterator<Item = &str> {
    let names = names.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter(|name| name.starts_with(NAMESPACE))
}
