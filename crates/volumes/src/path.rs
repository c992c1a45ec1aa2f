//! A path inside a volume, and how it is resolved.

use std::fmt;
use std::fs::File;
use std::str::FromStr;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::{ContentError, Volume};

const MOST_BYTES: usize = 4095;
/// The kernel gives up on a `..` in a symlink if anything on the host is renamed meanwhile.
const TRIES: usize = 64;

/// Names joined by single slashes, none of them `.` or `..`. The root has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumePath(String);

impl FromStr for VolumePath {
    type Err = ContentError;

    fn from_str(text: &str) -> Result<Self, ContentError> {
        if text.is_empty() || text.len() > MOST_BYTES || text.contains('\0') {
            return Err(ContentError::Invalid("a path has 1 to 4095 bytes, none of them NUL"));
        }
        let mut names = Vec::new();
        for name in text.split('/') {
            match name {
                "" | "." => {}
                ".." => drop(names.pop().ok_or(ContentError::Outside)?),
                name => names.push(name),
            }
        }
        Ok(Self(names.join("/")))
    }
}

impl fmt::Display for VolumePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.0)
    }
}

impl VolumePath {
    /// Splits the path into its parent and its last name. The root has neither.
    pub(crate) fn split(&self) -> Option<(Self, &str)> {
        let (parent, name) = self.0.rsplit_once('/').unwrap_or(("", &self.0));
        (!name.is_empty()).then(|| (Self(parent.to_owned()), name))
    }

    /// The path's ancestors from the top down, and then the path itself. The root is left out.
    pub(crate) fn descent(&self) -> impl Iterator<Item = Self> {
        let ends = self.0.match_indices('/').map(|(at, _)| at).chain([self.0.len()]);
        ends.filter(|&end| end > 0).map(|end| Self(self.0[..end].to_owned()))
    }
}

impl Volume {
    /// Opens with `O_PATH`, which neither waits on a FIFO nor wakes a device.
    pub(crate) fn resolve(&self, path: &VolumePath, flags: OFlags) -> Result<File, ContentError> {
        let path = if path.0.is_empty() { "." } else { &path.0 };
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
        for _ in 0..TRIES {
            match rustix::fs::openat2(&self.root, path, flags, Mode::empty(), beneath) {
                Err(Errno::AGAIN) => {}
                Err(Errno::XDEV) => return Err(ContentError::Outside),
                opened => return Ok(opened?.into()),
            }
        }
        Err(Errno::AGAIN.into())
    }
}
