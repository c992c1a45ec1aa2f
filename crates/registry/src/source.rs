//! Where an image comes from, as users write it.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use aenv_types::pull::Credentials;
use sha2::{Digest, Sha256};

use crate::{DOCKER_HUB, Registries, Repository, digest};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Registry(Reference),
    /// `oci:DIR[:TAG]`
    Layout {
        dir: PathBuf,
        tag: Option<String>,
    },
    /// `docker-archive:FILE[:REF]`
    Archive {
        file: PathBuf,
        reference: Option<Reference>,
    },
}

/// An image's full name. It has a tag, a digest or both, and the digest decides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<String>,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("`{}` does not name an image: {reason}", text.escape_debug())]
pub struct InvalidSource {
    text: String,
    reason: &'static str,
}

impl InvalidSource {
    pub fn hint(&self) -> Option<String> {
        let forms = "[HOST/]NAME[:TAG][@DIGEST], oci:DIR[:TAG] or docker-archive:FILE[:REF]";
        Some(format!("write {forms}"))
    }
}

impl Source {
    /// The registry's host, with its port if it has one. Docker Hub is `docker.io`.
    pub fn registry(&self) -> Option<&str> {
        if let Self::Registry(reference) = self { Some(&reference.registry) } else { None }
    }

    /// Whether a digest fixes what the name stands for.
    pub fn has_digest(&self) -> bool {
        matches!(self, Self::Registry(reference) if reference.has_digest())
    }

    /// A readable start for the name of a template, such as `python-3.12-slim-`. It has at most
    /// 100 characters, and other images may have the same one.
    pub fn name_prefix(&self) -> String {
        let full = self.to_string().to_ascii_lowercase();
        let last = full.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let words = last.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
        let words = words.map(|word| word.trim_matches('.')).filter(|word| !word.is_empty());
        words.map(|word| format!("{word:.24}-")).take(4).collect()
    }

    /// The same image for a process whose working directory is not `cwd`.
    pub fn absolute(self, cwd: &Path) -> Self {
        match self {
            Self::Registry(_) => self,
            Self::Layout { dir, tag } => Self::Layout { dir: cwd.join(dir), tag },
            Self::Archive { file, reference } => Self::Archive { file: cwd.join(file), reference },
        }
    }
}

impl FromStr for Source {
    type Err = InvalidSource;

    fn from_str(text: &str) -> Result<Self, InvalidSource> {
        let invalid = |reason| InvalidSource { text: text.to_owned(), reason };
        if let Some(rest) = text.strip_prefix("oci:") {
            let (dir, tag) = split_path(rest).map_err(invalid)?;
            Ok(Self::Layout { dir, tag: tag.map(str::to_owned) })
        } else if let Some(rest) = text.strip_prefix("docker-archive:") {
            let (file, reference) = split_path(rest).map_err(invalid)?;
            Ok(Self::Archive { file, reference: reference.map(str::parse).transpose()? })
        } else {
            text.strip_prefix("docker://").unwrap_or(text).parse().map(Self::Registry)
        }
    }
}

/// Splits at the first colon that no backslash escapes.
fn split_path(text: &str) -> Result<(PathBuf, Option<&str>), &'static str> {
    let (mut path, mut rest) = (String::new(), None);
    let mut chars = text.char_indices().peekable();
    while let Some((at, c)) = chars.next() {
        match c {
            ':' => {
                rest = Some(&text[at + 1..]);
                break;
            }
            '\\' => path.push(chars.next_if(|(_, c)| matches!(c, ':' | '\\')).map_or(c, |e| e.1)),
            _ => path.push(c),
        }
    }
    match rest {
        _ if path.is_empty() => Err("the path is empty"),
        Some("") => Err("nothing follows the colon"),
        _ => Ok((path.into(), rest)),
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, path, name) = match self {
            Self::Registry(reference) => return reference.fmt(f),
            Self::Layout { dir, tag } => ("oci", dir, tag.clone()),
            Self::Archive { file, reference } => {
                ("docker-archive", file, reference.as_ref().map(Reference::to_string))
            }
        };
        let path = path.to_string_lossy().replace('\\', r"\\").replace(':', r"\:");
        write!(f, "{scheme}:{path}")?;
        name.map_or(Ok(()), |name| write!(f, ":{name}"))
    }
}

impl Reference {
    pub fn has_digest(&self) -> bool {
        self.digest.is_some()
    }

    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The template that is the local image of this name. It is `NAME[:TAG]` itself where a template
    /// may be called that, with `latest` as the default tag.
    pub fn local_name(&self) -> String {
        let is_word = |text: &str| {
            text.len() <= 128
                && !text.starts_with('_')
                && !text.contains(|c: char| c.is_ascii_uppercase() || c == '/')
        };
        let name = self.repository.strip_prefix("library/");
        let name = name
            .filter(|name| self.registry == DOCKER_HUB && self.digest.is_none() && is_word(name));
        match (name, self.tag.as_deref()) {
            (Some(name), Some("latest")) => name.to_owned(),
            (Some(name), Some(tag)) if is_word(tag) && tag != "default" => format!("{name}:{tag}"),
            _ => {
                let hash = hex::encode(&Sha256::digest(self.to_string())[..8]);
                format!("docker-{}{hash}", Source::Registry(self.clone()).name_prefix())
            }
        }
    }

    pub fn is_allowed(&self, Registries { allowed, .. }: &Registries) -> bool {
        allowed.is_empty() || allowed.iter().any(|it| it.has(&self.registry, &self.repository))
    }

    pub fn repository(&self, registries: &Registries, login: Option<Credentials>) -> Repository {
        registries.repository(&self.registry, &self.repository, login)
    }
}

impl FromStr for Reference {
    type Err = InvalidSource;

    fn from_str(text: &str) -> Result<Self, InvalidSource> {
        let require = |holds: bool, reason| {
            if holds { Ok(()) } else { Err(InvalidSource { text: text.to_owned(), reason }) }
        };
        require(!text.contains("://"), "it has a URL scheme")?;
        let (name, digest) = text.split_once('@').map_or((text, None), |(n, d)| (n, Some(d)));
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (name, digest.is_none().then_some("latest")),
        };
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => (DOCKER_HUB, path),
            Some((host, path)) if host == "localhost" || host.contains(['.', ':']) => (host, path),
            _ => (DOCKER_HUB, name),
        };
        require(is_host(registry), "the registry is not a host name with an optional port")?;
        require(
            path.len() <= 255 && path.split('/').all(is_path_component),
            "a name is lower-case letters and digits, joined by `.`, `_`, `-` or `/`",
        )?;
        require(tag.is_none_or(is_tag), "a tag is up to 128 letters, digits, `_`, `.` and `-`")?;
        require(
            digest.is_none_or(|digest| digest::hex_of(digest).is_some()),
            "a digest is `sha256:` and 64 hexadecimal digits",
        )?;
        let official = registry == DOCKER_HUB && !path.contains('/');
        Ok(Self {
            registry: registry.to_ascii_lowercase(),
            repository: if official { format!("library/{path}") } else { path.to_owned() },
            tag: tag.map(str::to_owned),
            digest: digest.map(str::to_owned),
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

fn is_host(text: &str) -> bool {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let host_is_valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    host_is_valid && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

fn is_path_component(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator =
        |marks: &str| matches!(marks, "." | "_" | "__") || marks.chars().all(|c| c == '-');
    text.starts_with(plain) && text.ends_with(plain) && text.split(plain).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 128 && text.starts_with(word) && text.chars().all(|c| word(c) || ".-".contains(c))
}
