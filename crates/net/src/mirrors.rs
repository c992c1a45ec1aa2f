//! The operator's package mirrors, which a guest reaches whatever addresses its policy closes.
//!
//! A guest uses a mirror's own URL, so TLS and the links in its pages hold. The resolver gives its
//! name an address that stands for it, the firewall turns that port to a relay, and the relay
//! connects from the host.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

use aenv_types::agent;
use http::Uri;
use serde::{Deserialize, Serialize};

use crate::policy::host_name;

/// Just past the guest's own network, so that it is sent to the gateway.
const FIRST_STAND_IN: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 24);

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum InvalidMirror {
    #[error("write it as http://HOST[:PORT][/PATH] or the same with https, with no query or quote")]
    Url,
    #[error("it has a login, which every guest could read; put a proxy that adds it in between")]
    Login,
    #[error(
        "guests cannot use that host, so its certificate would not fit; give it a name, or use http"
    )]
    Unnamed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirror {
    pub(crate) tls: bool,
    host: String,
    port: u16,
    path: String,
}

impl FromStr for Mirror {
    type Err = InvalidMirror;

    fn from_str(text: &str) -> Result<Self, InvalidMirror> {
        let uri: Uri = text.parse().map_err(|_| InvalidMirror::Url)?;
        let authority = uri.authority().ok_or(InvalidMirror::Url)?;
        if authority.as_str().contains('@') {
            return Err(InvalidMirror::Login);
        }
        let tls = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(InvalidMirror::Url),
        };
        let port = match authority.as_str() == authority.host() {
            true => Some(if tls { 443 } else { 80 }),
            false => authority.port_u16().filter(|port| *port != 0),
        };
        let is_plain =
            text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._~:/%+[]".contains(&it));
        let mirror = Self {
            tls,
            host: authority.host().trim_end_matches('.').to_ascii_lowercase(),
            port: port.filter(|_| is_plain).ok_or(InvalidMirror::Url)?,
            path: uri.path().to_owned(),
        };
        if tls && mirror.name().is_none() && mirror.literal().is_none() {
            return Err(InvalidMirror::Unnamed);
        }
        Ok(mirror)
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url(&self.host))
    }
}

impl Mirror {
    /// The host and port at which the node connects to the mirror.
    pub(crate) fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// The mirror's host, if that is a name that a guest would ask the resolver for.
    fn name(&self) -> Option<String> {
        host_name(&self.host).filter(|name| name.rsplit('.').next() != Some("localhost"))
    }

    /// The mirror's host, if that is an address that a guest would send to the gateway.
    fn literal(&self) -> Option<Ipv4Addr> {
        let address = self.host.parse::<Ipv4Addr>().ok();
        address.filter(|it| !it.is_loopback() && !it.is_unspecified())
    }

    fn url(&self, host: &str) -> String {
        let (scheme, usual) = if self.tls { ("https", 443) } else { ("http", 80) };
        let port = if self.port == usual { String::new() } else { format!(":{}", self.port) };
        format!("{scheme}://{host}{port}{}", self.path)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mirrors {
    pub apt_proxy: Option<Mirror>,
    pub python_index: Option<Mirror>,
    pub npm_registry: Option<Mirror>,
}

impl Mirrors {
    pub(crate) fn all(&self) -> impl Iterator<Item = &Mirror> {
        [&self.apt_proxy, &self.python_index, &self.npm_registry].into_iter().flatten()
    }

    /// Each mirror, with a small page that a working one answers without an error of its own.
    pub(crate) fn probe_urls(&self) -> impl Iterator<Item = (&Mirror, String)> {
        let mirrors = [&self.apt_proxy, &self.python_index, &self.npm_registry];
        mirrors.into_iter().zip(["/", "/pip/", "/-/ping"]).filter_map(|(mirror, page)| {
            let mirror = mirror.as_ref()?;
            Some((mirror, format!("{}{page}", mirror.to_string().trim_end_matches('/'))))
        })
    }

    /// The address at which a guest connects to `mirror`.
    pub(crate) fn address(&self, mirror: &Mirror) -> SocketAddrV4 {
        let index = self.all().zip(0..).find(|(it, _)| it.host == mirror.host).map_or(0, |it| it.1);
        let stand_in = Ipv4Addr::from_bits(FIRST_STAND_IN.to_bits() + index);
        SocketAddrV4::new(mirror.literal().unwrap_or(stand_in), mirror.port)
    }

    pub fn for_guests(&self) -> agent::Mirrors {
        let url = |mirror: &Option<Mirror>| {
            let mirror = mirror.as_ref()?;
            let host = mirror.name().unwrap_or_else(|| self.address(mirror).ip().to_string());
            Some(mirror.url(&host))
        };
        agent::Mirrors {
            apt_proxy: url(&self.apt_proxy),
            python_index: url(&self.python_index),
            npm_registry: url(&self.npm_registry),
        }
    }

    pub(crate) fn addresses(&self) -> Vec<SocketAddrV4> {
        self.all().map(|mirror| self.address(mirror)).collect()
    }

    pub(crate) fn resolve(&self, name: &str) -> Option<Ipv4Addr> {
        let mirror = self.all().find(|mirror| mirror.name().is_some_and(|own| own == name))?;
        Some(*self.address(mirror).ip())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_gets_a_mirrors_own_url_unless_it_could_not_dial_that() {
        let mirror = |text: &str| Some(text.parse().unwrap());
        let mirrors = Mirrors {
            apt_proxy: mirror("http://localhost:3142"),
            python_index: mirror("https://Index.Test/simple"),
            npm_registry: mirror("http://10.0.0.5:4873/"),
        };
        let seen = mirrors.for_guests();
        assert_eq!(seen.apt_proxy.unwrap(), "http://169.254.0.24:3142/");
        assert_eq!(seen.python_index.unwrap(), "https://index.test/simple");
        assert_eq!(seen.npm_registry.unwrap(), "http://10.0.0.5:4873/");
        assert_eq!(mirrors.resolve("index.test"), Some(Ipv4Addr::new(169, 254, 0, 25)));
        assert_eq!(mirrors.resolve("localhost"), None);
    }

    #[test]
    fn a_url_that_cannot_work_or_would_leak_is_refused() {
        for (text, error) in [
            ("index.test/simple", InvalidMirror::Url),
            ("ftp://index.test", InvalidMirror::Url),
            ("http://index.test:99999", InvalidMirror::Url),
            ("http://index.test/a?token=b", InvalidMirror::Url),
            ("http://index.test/\"a", InvalidMirror::Url),
            ("https://me:secret@index.test", InvalidMirror::Login),
            ("https://127.0.0.1", InvalidMirror::Unnamed),
        ] {
            assert_eq!(text.parse::<Mirror>(), Err(error), "{text}");
        }
    }
}
