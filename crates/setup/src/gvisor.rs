//! Finding gVisor's `runsc`, and keeping each version that a server has used.
//!
//! A checkpoint restores only under the version that saved it, and holds every file that its guest
//! has written. So an upgrade of the host's package must not take the old version away.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::tool;

const PROGRAM: &str = "runsc";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Runsc {
    pub binary: PathBuf,
    pub version: String,
}

/// Those on `PATH` that say their version, in that order.
pub fn installed() -> Vec<Runsc> {
    let describe = |binary: PathBuf| {
        let version = parse_version(&tool::version_output(&binary).ok()?)?;
        Some(Runsc { binary, version })
    };
    let mut all = Vec::from_iter(tool::on_path(PROGRAM).filter_map(describe));
    all.dedup_by(|a, b| a.version == b.version);
    all
}

/// The copies in `dir`, the last made first.
pub fn kept(dir: &Path) -> Vec<Runsc> {
    let describe = |entry: fs::DirEntry| {
        let version =
            entry.file_name().to_str()?.strip_prefix(PROGRAM)?.strip_prefix('-')?.to_owned();
        Some((entry.metadata().ok()?.modified().ok()?, Runsc { binary: entry.path(), version }))
    };
    let mut all =
        Vec::from_iter(fs::read_dir(dir).into_iter().flatten().flatten().filter_map(describe));
    all.sort_by_key(|(made, _)| std::cmp::Reverse(*made));
    all.into_iter().map(|(_, runsc)| runsc).collect()
}

impl Runsc {
    /// Copies it into `dir`, for good.
    pub fn keep(&self, dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let (copy, binary) = (
            tempfile::NamedTempFile::new_in(dir)?,
            dir.join(format!("{PROGRAM}-{}", self.version)),
        );
        fs::copy(&self.binary, &copy)?;
        copy.as_file().sync_all()?;
        copy.persist(&binary)?;
        Ok(Self { binary, version: self.version.clone() })
    }
}

fn parse_version(said: &str) -> Option<String> {
    let version = said.lines().next()?.strip_prefix("runsc version ")?.trim();
    let is_plain = version.chars().all(|c| c.is_ascii_alphanumeric() || "._-+~".contains(c));
    (is_plain && version.contains(|c: char| c.is_ascii_digit())).then(|| version.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_that_names_no_version_is_not_used() {
        assert_eq!(
            parse_version("runsc version 0.0~20240729.0\nspec: 1.2.0").unwrap(),
            "0.0~20240729.0"
        );
        assert_eq!(
            parse_version("runsc version release-20250113.0\n").unwrap(),
            "release-20250113.0"
        );
        assert_eq!(parse_version("runsc version VERSION_MISSING\n"), None);
    }
}
