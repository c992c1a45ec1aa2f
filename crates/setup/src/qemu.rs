//! Finding QEMU.

use std::path::PathBuf;

use crate::tool::{self, ToolError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Qemu {
    pub binary: PathBuf,
    pub version: (u32, u32, u32),
}

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error("{} does not say which version of QEMU it is", .0.display())]
    NoVersion(PathBuf),
}

/// The first `qemu-system-x86_64` on `PATH`.
pub fn find() -> Result<Option<Qemu>, FindError> {
    let Some(binary) = tool::on_path("qemu-system-x86_64").next() else { return Ok(None) };
    match parse_version(&tool::version_output(&binary)?) {
        Some(version) => Ok(Some(Qemu { binary, version })),
        None => Err(FindError::NoVersion(binary)),
    }
}

fn parse_version(said: &str) -> Option<(u32, u32, u32)> {
    let (_, rest) = said.split_once("version ")?;
    let mut numbers = rest.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??, numbers.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_qemus_own_and_not_the_packages() {
        let said = "QEMU emulator version 8.2.2 (Debian 1:8.2.9+ds-0ubuntu1.4)\nCopyright";
        assert_eq!(parse_version(said), Some((8, 2, 2)));
        assert_eq!(parse_version("QEMU emulator version unknown"), None);
    }
}
