//! Which guest a request is for, if any.

use aenv_types::{SandboxId, agent};
use axum::http::{Request, header};

pub(super) const SANDBOX_HEADER: &str = "e2b-sandbox-id";
pub(super) const PORT_HEADER: &str = "e2b-sandbox-port";

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Port {
        sandbox: String,
        port: u16,
    },
    /// A signed URL under the server's own name, which says nothing of its sandbox.
    SignedFile,
    Invalid(&'static str),
}

pub(crate) fn host<B>(request: &Request<B>) -> Option<&str> {
    let authority = request.uri().authority().map(|authority| authority.as_str());
    authority.or_else(|| request.headers().get(header::HOST)?.to_str().ok())
}

impl Target {
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        // The host name comes first, so that a guest's own server is free to use these headers.
        if let Some(target) = host(request).and_then(Self::of_host) {
            return Some(target);
        }
        let text = |name| {
            request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let Some(sandbox) = text(SANDBOX_HEADER) else {
            return (request.uri().path() == "/files").then_some(Self::SignedFile);
        };
        Some(match text(PORT_HEADER).map_or(Ok(agent::PORT), |port| port.parse()) {
            Ok(port @ 1..) => Self::Port { sandbox: sandbox.into_owned(), port },
            _ => Self::Invalid("E2b-Sandbox-Port is not a port"),
        })
    }

    fn of_host(host: &str) -> Option<Self> {
        let (port, sandbox) = host.split_once('.')?.0.split_once('-')?;
        let sandbox: SandboxId = sandbox.to_ascii_lowercase().parse().ok()?;
        Some(Self::Port {
            sandbox: sandbox.into(),
            port: port.parse().ok().filter(|&port| port != 0)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "abcdefghij0123456789";

    fn target(host: &str, headers: &[(&str, &str)]) -> Option<Target> {
        let request = Request::get("/").header("host", host);
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        Target::of(&request.body(()).unwrap())
    }

    #[test]
    fn the_host_name_beats_the_headers() {
        let found = target(&format!("80-{ID}.example.test:8443"), &[(SANDBOX_HEADER, "other")]);
        assert_eq!(found, Some(Target::Port { sandbox: ID.into(), port: 80 }));
    }

    #[test]
    fn a_server_may_have_a_name_that_starts_with_a_number() {
        assert_eq!(target("10-0-0-1.example.test", &[]), None);
    }

    #[test]
    fn a_port_out_of_range_is_refused() {
        let found = target("localhost", &[(SANDBOX_HEADER, ID), (PORT_HEADER, "65536")]);
        assert!(matches!(found, Some(Target::Invalid(_))));
    }
}
