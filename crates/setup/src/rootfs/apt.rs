//! The host's apt sources for its own distribution, and how it reaches them.

use std::collections::BTreeSet;
use std::fs;

use reqwest::Url;

use super::BuildError;
use crate::distribution::{Distribution, field};
use crate::tool::{self, APT_CONFIG, APT_GET};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Source {
    suite: String,
    uri: String,
    component: String,
}

impl Source {
    pub fn line(&self) -> String {
        format!("deb {} {} {}\n", self.uri, self.suite, self.component)
    }

    /// The line for a guest, which has neither the host's files nor its passwords.
    pub fn public_line(&self) -> String {
        let list = self.uri.strip_prefix("mirror+file:").map(|path| path.trim_end_matches('/'));
        let mirrors = list.and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        let first = mirrors.lines().find(|line| line.starts_with("http"));
        let mut uri =
            first.and_then(|line| line.split('\t').next()).unwrap_or(&self.uri).to_owned();
        if let Ok(mut url) = Url::parse(&uri)
            && url.set_password(None).and(url.set_username("")).is_ok()
        {
            uri = url.into();
        }
        format!("deb {uri} {} {}\n", self.suite, self.component)
    }
}

pub(super) fn sources(host: &Distribution) -> Result<BTreeSet<Source>, BuildError> {
    let targets = tool::run(APT_GET.command()?.args(["indextargets", "Created-By: Packages"]))?;
    let sources = select(host, &targets);
    if !sources.iter().any(|source| source.suite == host.codename) {
        return Err(BuildError::NoSources(host.codename.clone()));
    }
    Ok(sources)
}

/// Picks the host's own suites by what each release file says of itself, so that any mirror counts.
fn select(host: &Distribution, targets: &str) -> BTreeSet<Source> {
    let suites = ["", "-updates", "-security"].map(|pocket| format!("{}{pocket}", host.codename));
    let source = |target: &str| {
        let value = |name| field(target, name).map(str::to_owned);
        let ours = value("Origin")? == host.family.name() && value("Architecture")? == "amd64";
        // A host may ask for `stable`, which moves on.
        let mut names = [value("Release"), value("Codename")].into_iter().flatten();
        let suite = names.find(|name| ours && suites.contains(name))?;
        Some(Source { suite, uri: value("Repo-URI")?, component: value("Component")? })
    };
    targets.split("\n\n").filter_map(source).collect()
}

/// The part of the host's apt configuration that downloads depend on. mmdebstrap reads none.
pub(super) fn download_options() -> Result<String, BuildError> {
    let dump = tool::run(APT_CONFIG.command()?.args(["dump", "--no-empty", "Acquire"]))?;
    let matters = |line: &&str| {
        let key = line.split(' ').next().unwrap_or_default().to_ascii_lowercase();
        let parts = ["proxy", "check-valid-until", "check-date", "forceipv"];
        parts.iter().any(|part| key.contains(part))
    };
    let logins = [
        r#"Dir::Etc::netrc "/etc/apt/auth.conf";"#,
        r#"Dir::Etc::netrcparts "/etc/apt/auth.conf.d";"#,
    ];
    Ok(dump.lines().filter(matters).chain(logins).map(|line| format!("{line}\n")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::distribution::Family;

    fn lines(family: Family, codename: &str, targets: &[[&str; 4]]) -> String {
        let records = targets.iter().map(|[origin, release, codename, uri]| {
            format!(
                "Origin: {origin}\nRelease: {release}\nCodename: {codename}\nRepo-URI: {uri}\n\
                 Component: main\nArchitecture: amd64\n\n"
            )
        });
        let host = Distribution { family, codename: codename.to_owned() };
        select(&host, &records.collect::<String>()).iter().map(Source::public_line).collect()
    }

    #[test]
    fn only_the_hosts_own_release_is_taken() {
        let targets = [
            ["Debian", "stable", "trixie", "http://a.test/"],
            ["Debian", "trixie-security", "trixie-security", "http://b.test/"],
            ["Debian", "sid", "sid", "http://a.test/"],
            ["Debian Backports", "trixie-backports", "trixie-backports", "http://a.test/"],
            ["Docker", "trixie", "trixie", "http://c.test/"],
        ];
        assert_eq!(
            lines(Family::Debian, "trixie", &targets),
            "deb http://a.test/ trixie main\ndeb http://b.test/ trixie-security main\n"
        );
    }

    #[test]
    fn ubuntus_pockets_share_a_codename() {
        let targets = ["noble", "noble-updates", "noble-backports"]
            .map(|release| ["Ubuntu", release, "noble", "http://a.test/"]);
        assert_eq!(
            lines(Family::Ubuntu, "noble", &targets),
            "deb http://a.test/ noble main\ndeb http://a.test/ noble-updates main\n"
        );
    }

    #[test]
    fn a_guest_gets_neither_a_password_nor_a_path_of_the_host() {
        let list = tempfile::NamedTempFile::new().unwrap();
        fs::write(&list, "# nearest first\nhttps://me:secret@a.test/debian\tpriority:1\n").unwrap();
        let uri = format!("mirror+file:{}/", list.path().display());
        assert_eq!(
            lines(Family::Debian, "trixie", &[["Debian", "trixie", "trixie", &uri]]),
            "deb https://a.test/debian trixie main\n"
        );
    }
}
