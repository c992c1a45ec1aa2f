//! Which distribution the host runs, and the record format of its package manager.

use std::fs;
use std::path::Path;

use crate::files::{At, FileError};

#[derive(Debug, thiserror::Error)]
pub enum DistributionError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("this host runs `{0}`, and packages can be fetched only on Debian or Ubuntu")]
    Unsupported(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Debian,
    Ubuntu,
}

impl Family {
    /// The distribution's name, which is also the `Origin` of its archive.
    pub fn name(self) -> &'static str {
        match self {
            Self::Debian => "Debian",
            Self::Ubuntu => "Ubuntu",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Distribution {
    pub family: Family,
    pub codename: String,
}

impl Distribution {
    pub fn of_host() -> Result<Self, DistributionError> {
        let path = Path::new("/etc/os-release");
        Self::parse(&fs::read_to_string(path).at("read", path)?)
    }

    fn parse(os_release: &str) -> Result<Self, DistributionError> {
        let value = |key: &str| {
            let mut lines = os_release.lines();
            let value = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix('='))?;
            Some(value.trim_matches(['"', '\'']).to_owned())
        };
        // Ubuntu's derivatives use its archive and say which release of it.
        let (family, codename) = match (value("UBUNTU_CODENAME"), value("VERSION_CODENAME")) {
            (Some(codename), _) => (Family::Ubuntu, codename),
            (None, Some(codename)) if value("ID").as_deref() == Some("debian") => {
                (Family::Debian, codename)
            }
            _ => {
                let name = value("PRETTY_NAME").unwrap_or_else(|| "Linux".to_owned());
                return Err(DistributionError::Unsupported(name));
            }
        };
        Ok(Self { family, codename })
    }
}

/// A one-line field of one of the records that apt prints with blank lines between them.
pub(crate) fn field<'a>(record: &'a str, name: &str) -> Option<&'a str> {
    record.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}
