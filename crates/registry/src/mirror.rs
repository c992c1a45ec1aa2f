//! A registry that stands in for another.

use std::str::FromStr;

use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::DOCKER_HUB;
use crate::transport::authority;

/// A mirror, written as `[HOST=]URL`. Without a host it stands in for Docker Hub.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirror {
    pub(crate) registry: String,
    pub(crate) scheme: String,
    pub(crate) host: String,
    /// The URL's path, which comes before each repository's name. It is empty or ends in `/`.
    pub(crate) prefix: String,
}

/// A mirror could not be parsed. The error does not quote the text, which may hold a password.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0}")]
pub struct InvalidMirror(&'static str);

impl FromStr for Mirror {
    type Err = InvalidMirror;

    fn from_str(text: &str) -> Result<Self, InvalidMirror> {
        let (registry, url) = match text.split_once('=') {
            Some((host, url)) if !host.contains("://") => (host.to_ascii_lowercase(), url),
            _ => (DOCKER_HUB.to_owned(), text),
        };
        let in_host = |c: char| c.is_ascii_alphanumeric() || ".-:[]".contains(c);
        if registry.is_empty() || !registry.chars().all(in_host) {
            let reason = "a registry's host, such as `ghcr.io`, comes before the `=`";
            return Err(InvalidMirror(reason));
        }
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.ok_or(InvalidMirror("a mirror is a URL that starts with http:// or https://"))?;
        let has_login = !url.username().is_empty() || url.password().is_some();
        if has_login || url.query().or(url.fragment()).is_some() {
            return Err(InvalidMirror("a mirror's URL has no login, query or fragment"));
        }
        // Other tools are given the API's own root.
        let parts = url.path().split('/').filter(|part| !part.is_empty()).enumerate();
        let parts = parts.filter(|&part| part != (0, "v2"));
        let is_hub = matches!(registry.as_str(), "index.docker.io" | "registry-1.docker.io");
        Ok(Self {
            registry: if is_hub { DOCKER_HUB.to_owned() } else { registry },
            scheme: url.scheme().to_owned(),
            host: authority(&url),
            prefix: parts.map(|(_, part)| format!("{part}/")).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_stands_for_docker_hub_unless_it_names_a_registry() {
        for (text, parts) in [
            ("http://m.test:5000", ["docker.io", "http", "m.test:5000", ""]),
            ("index.docker.io=https://m.test/v2/", ["docker.io", "https", "m.test", ""]),
            ("A.test:1=https://m.test/of/a", ["a.test:1", "https", "m.test", "of/a/"]),
        ] {
            let Mirror { registry, scheme, host, prefix } = text.parse().unwrap();
            assert_eq!([registry, scheme, host, prefix], parts);
        }
    }

    #[test]
    fn what_is_not_a_mirror_is_refused() {
        for text in ["", "m.test:5000", "=http://m", "*=http://m", "http://a:b@m", "http://m?a=b"] {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
