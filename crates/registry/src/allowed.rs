//! The operator's list of the registries that a server may use.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An entry of the list: `HOST[:PORT][/PREFIX]`. A host that begins with `*.` matches subdomains.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Allowed {
    host: String,
    /// Whole parts of a repository's name. It is empty or ends in `/`.
    prefix: String,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("write HOST[:PORT][/PREFIX], such as `ghcr.io/my-org` or `*.example.com`, with no scheme")]
pub struct InvalidAllowed;

impl FromStr for Allowed {
    type Err = InvalidAllowed;

    fn from_str(text: &str) -> Result<Self, InvalidAllowed> {
        let text = text.to_ascii_lowercase();
        let (host, prefix) = text.split_once('/').unwrap_or((&text, ""));
        let is_of = |text: &str, marks: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let parts: Vec<_> = prefix.split_terminator('/').collect();
        if !is_of(host.strip_prefix("*.").unwrap_or(host), ".-:[]")
            || host.ends_with(':')
            || !parts.iter().all(|part| is_of(part, "._-"))
        {
            return Err(InvalidAllowed);
        }
        let prefix = parts.iter().map(|part| format!("{part}/")).collect();
        Ok(Self { host: host.to_owned(), prefix })
    }
}

impl Allowed {
    pub(crate) fn has_host(&self, host: &str) -> bool {
        self.host.strip_prefix('*').map_or(host == self.host, |suffix| host.ends_with(suffix))
    }

    pub(crate) fn has(&self, registry: &str, repository: &str) -> bool {
        self.has_host(registry) && format!("{repository}/").starts_with(&self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Registries;

    #[test]
    fn an_entry_matches_whole_labels_and_whole_parts() {
        let has = |entry: &str, image: &str| {
            let (registry, repository) = image.split_once('/').unwrap();
            entry.parse::<Allowed>().unwrap().has(registry, repository)
        };
        assert!(has("A.test", "a.test/x") && has("*.a.test", "b.c.a.test/x"));
        assert!(has("a.test/org/", "a.test/org/x") && has("a.test/org", "a.test/org"));
        assert!(!has("a.test", "a.test:5000/x") && !has("a.test", "a.test.other.test/x"));
        assert!(!has("*.a.test", "nota.test/x") && !has("a.test/org", "a.test/organ/x"));
    }

    #[test]
    fn what_is_not_an_entry_is_refused() {
        for text in ["", "*", "https://a.test", "a.*.test", "a.test//x", "a.test/x:1", "u@a.test"] {
            assert!(text.parse::<Allowed>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_address_is_internal_however_it_is_written() {
        let listed = Registries { insecure: vec!["192.0.2.7".into()], ..Registries::default() };
        for host in ["localhost:1", "a.localhost", "127.1", "0x7f.1:80", "[::1]:5000", "db:5432"] {
            assert!(listed.may_be_internal(host), "{host}");
        }
        assert!(!listed.may_be_internal("a.test") && !listed.may_be_internal("192.0.2.7:5000"));
    }
}
