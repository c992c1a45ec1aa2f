//! Reading which name a guest asks for, from the start of its connection.

use std::io;

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;

use super::stream::Stream;
use crate::policy::{HTTPS, host_name};

const MAX_BYTES: usize = 64 << 10;
/// Each read parses from the start, so a greeting sent byte by byte must not go on for long.
const MAX_READS: usize = 256;
/// The most headers that hyper accepts.
const MAX_HEADERS: usize = 100;

#[derive(Debug, PartialEq)]
enum Greeting {
    Incomplete,
    /// Holds no name if the greeting names no host, or is of another protocol.
    Complete(Option<String>),
}

/// Reads the TLS server name or the `Host` header, and rewinds the stream to its start.
pub async fn name(guest: &mut Stream, port: u16) -> io::Result<Option<String>> {
    let parse = if port == HTTPS { client_hello } else { request_head };
    let mut seen = Vec::new();
    let mut name = None;
    for _ in 0..MAX_READS {
        seen.reserve(4096);
        if seen.len() >= MAX_BYTES || guest.read_buf(&mut seen).await? == 0 {
            break;
        }
        if let Greeting::Complete(found) = parse(&seen) {
            name = found;
            break;
        }
    }
    guest.rewind(seen);
    Ok(name)
}

/// The host of a `Host` header or of a URL's authority.
pub fn without_port(authority: &[u8]) -> Option<String> {
    let authority = str::from_utf8(authority).ok()?;
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    host_name(host).filter(|_| port.bytes().all(|byte| byte.is_ascii_digit()))
}

fn client_hello(mut bytes: &[u8]) -> Greeting {
    const HANDSHAKE: u8 = 22;
    if bytes.first().is_some_and(|kind| *kind != HANDSHAKE) {
        return Greeting::Complete(None);
    }
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match (acceptor.read_tls(&mut bytes), acceptor.accept()) {
            (Ok(_), Ok(Some(hello))) => {
                return Greeting::Complete(hello.client_hello().server_name().and_then(host_name));
            }
            (Ok(1..), Ok(None)) => {}
            _ => return Greeting::Complete(None),
        }
    }
    Greeting::Incomplete
}

fn request_head(bytes: &[u8]) -> Greeting {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => Greeting::Incomplete,
        Ok(httparse::Status::Complete(_)) => {
            let host = request.headers.iter().find(|h| h.name.eq_ignore_ascii_case("host"));
            Greeting::Complete(host.and_then(|host| without_port(host.value)))
        }
        Err(_) => Greeting::Complete(None),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nA: b\r\nhOsT: API.example.test.:80\r\n\r\n";

    fn hello(fragment: Option<usize>) -> Vec<u8> {
        let mut config = rustls::ClientConfig::builder_with_provider(crate::authority::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        config.max_fragment_size = fragment;
        let name = "api.example.test".try_into().unwrap();
        let mut client = rustls::ClientConnection::new(Arc::new(config), name).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    #[test]
    fn a_greeting_gives_its_name_once_whole_however_it_is_split() {
        type Parser = fn(&[u8]) -> Greeting;
        let cases: [(Parser, _); 3] = [
            (request_head, REQUEST.to_vec()),
            (client_hello, hello(None)),
            (client_hello, hello(Some(40))),
        ];
        for (parse, bytes) in cases {
            assert!((0..bytes.len()).all(|end| parse(&bytes[..end]) == Greeting::Incomplete));
            assert_eq!(parse(&bytes), Greeting::Complete(Some("api.example.test".into())));
        }
    }

    #[test]
    fn an_authority_that_servers_could_read_two_ways_has_no_name() {
        for text in ["a.test:80@b.test", "a.test@b.test", "a.test, b.test", "192.0.2.1", ""] {
            assert_eq!(without_port(text.as_bytes()), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_greeting_gives_a_well_formed_name_or_none(at: usize, byte: u8) {
            for mut bytes in [hello(None), REQUEST.to_vec()] {
                let at = at % bytes.len();
                bytes[at] = byte;
                for greeting in [client_hello(&bytes), request_head(&bytes)] {
                    if let Greeting::Complete(Some(name)) = greeting {
                        prop_assert_eq!(host_name(&name), Some(name));
                    }
                }
            }
        }
    }
}
