//! Header injection.

use std::collections::BTreeMap;

use aenv_types::network::Egress;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::domains::get;
use crate::guest::{Sandbox, assert_echoes, read_past};
use crate::internet::{API, GREETER, OTHER};
use crate::world::{HOST, denying, nets, offline, only_domains, world};

/// Each rule is given for HTTPS and for plain HTTP.
fn with_tokens(rules: &[(&str, &str)], egress: Egress) -> Egress {
    let mut headers = BTreeMap::new();
    for ((domain, token), scheme) in rules.iter().flat_map(|rule| [(rule, ""), (rule, "http://")]) {
        headers
            .insert(format!("{scheme}{domain}"), vec![("X-Token".to_owned(), token.to_string())]);
    }
    Egress { headers, ..egress }
}

fn api_secret() -> Egress {
    with_tokens(&[("api.test", "secret")], Egress::default())
}

#[test]
fn a_rule_replaces_the_header_on_every_request_and_other_sites_are_untouched() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &api_secret()).await;
        for scheme in ["http", "https"] {
            let url = format!("{scheme}://api.test/");
            let arguments = ["-H", "x-token: a", "-H", "x-token: b", &url, &url];
            let pages = sandbox.curl(world, "node", API, &arguments).unwrap();
            assert_eq!(pages, format!("{API} api.test [secret]").repeat(2));
            let page =
                sandbox.curl(world, "internet", OTHER, &[&format!("{scheme}://other.test/")]);
            assert_eq!(page.unwrap(), format!("{OTHER} other.test []"));
        }
    });
}

#[test]
fn a_guest_cannot_have_a_secret_sent_in_the_clear() {
    world(async |world| {
        let network = world.network().await;
        for policy in [Egress::default(), only_domains(&["api.test"])] {
            let mut egress = with_tokens(&[("api.test", "secret")], policy);
            egress.headers.remove("http://api.test");
            let sandbox = Sandbox::start(&network, &egress).await;
            let page = |url| sandbox.curl(world, "node", API, &[url]).unwrap();
            assert_eq!(page("http://api.test/"), format!("{API} api.test []"));
            assert_eq!(page("https://api.test/"), format!("{API} api.test [secret]"));
        }
    });
}

#[test]
fn the_most_specific_rule_applies() {
    world(async |world| {
        let rules =
            [("*.wild.test", "wide"), ("*.b.wild.test", "narrow"), ("a.b.wild.test", "exact")];
        let egress = with_tokens(&rules, only_domains(&["*.wild.test"]));
        let sandbox = Sandbox::start(&world.network().await, &egress).await;
        for (label, token) in [("b", "wide"), ("c.b", "narrow"), ("a.b", "exact")] {
            let page =
                sandbox.curl(world, "node", OTHER, &[&format!("https://{label}.wild.test/")]);
            assert_eq!(page.unwrap(), format!("{OTHER} {label}.wild.test [{token}]"));
        }
    });
}

#[test]
fn a_rule_allows_nothing() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &offline()).await;
        let but_other = Egress { allow: nets(&[OTHER]), ..offline() };
        for egress in [offline(), denying(&[API]), only_domains(&["other.test"]), but_other] {
            sandbox.set_egress(&with_tokens(&[("api.test", "s")], egress)).await.unwrap();
            for address in [API, OTHER] {
                assert!(sandbox.curl(world, "node", address, &["https://api.test/"]).is_err());
            }
        }
        assert_eq!(world.internet.requests(), [""; 0]);
    });
}

#[test]
fn a_secret_goes_only_to_its_own_name_at_that_names_address() {
    world(async |world| {
        let egress = with_tokens(&[("api.test", "secret"), ("other.test", "o")], Egress::default());
        let sandbox = Sandbox::start(&world.network().await, &egress).await;
        let status = |arguments: &[&str]| {
            let arguments = [&["-o/dev/null", "-w%{http_code}"], arguments].concat();
            sandbox.curl(world, "node", OTHER, &arguments).unwrap()
        };
        assert_eq!(status(&["-H", "Host: api.test", "https://other.test/"]), "421");
        for url in ["http://api.test/", "https://api.test/"] {
            assert_eq!(status(&["--request-target", "http://other.test/", url]), "421");
            assert_eq!(status(&["-X", "TRACE", url]), "405");
        }
        assert_eq!(status(&["-H", "Host: other.test", "https://api.test/"]), "421");
        assert_eq!(world.internet.requests(), [""; 0]);

        for url in ["http://api.test/", "https://api.test/"] {
            let page = sandbox.curl(world, "node", OTHER, &[url]).unwrap();
            assert_eq!(page, format!("{API} api.test [secret]"));
        }
    });
}

#[test]
fn a_site_with_the_wrong_certificate_gets_nothing_and_the_guest_is_told() {
    world(async |world| {
        let egress = with_tokens(&[("forged.test", "secret")], Egress::default());
        let sandbox = Sandbox::start(&world.network().await, &egress).await;
        let page = sandbox.curl(world, "node", API, &["-i", "https://forged.test/"]).unwrap();
        assert!(page.starts_with("HTTP/1.1 502") && page.contains("certificate"), "{page}");
        assert_eq!(world.internet.requests(), [""; 0]);
    });
}

#[test]
fn bodies_stream_both_ways() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &api_secret()).await;
        let mut stream = sandbox.connect(API, 80).await.unwrap();
        let head = "POST /echo HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n";
        stream.write_all(head.as_bytes()).await.unwrap();
        for word in ["first", "again"] {
            stream.write_all(format!("5\r\n{word}\r\n").as_bytes()).await.unwrap();
            read_past(&mut stream, word).await;
        }

        let text: String = (0..300_000).map(|n| format!("{n} ")).collect();
        let file = world.dir.path().join("upload");
        std::fs::write(&file, &text).unwrap();
        let arguments = ["-T", file.to_str().unwrap(), "https://api.test/echo"];
        assert!(sandbox.curl(world, "node", API, &arguments).unwrap() == text);
    });
}

#[test]
fn an_upgrade_gets_the_header_and_then_carries_anything() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &api_secret()).await;
        let mut stream = sandbox.connect(API, 80).await.unwrap();
        let head =
            "GET /upgrade HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade\r\nUpgrade: echo";
        stream.write_all(format!("{head}\r\n\r\n").as_bytes()).await.unwrap();
        let answer = read_past(&mut stream, "\r\n\r\n").await;
        assert!(answer.starts_with("HTTP/1.1 101") && answer.contains("connection: upgrade"));
        assert_echoes(&mut stream).await;
        assert_eq!(world.internet.requests(), [format!("{API} api.test [secret]")]);
    });
}

#[test]
fn an_open_connection_follows_a_changed_rule_and_ends_cleanly() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &api_secret()).await;
        let mut stream = sandbox.connect(API, 80).await.unwrap();
        let rotated = with_tokens(&[("api.test", "new")], Egress::default());
        for (egress, seen) in [(api_secret(), "[secret]"), (rotated, "[new]")] {
            sandbox.set_egress(&egress).await.unwrap();
            get(&mut stream, "api.test").await;
            assert!(read_past(&mut stream, "]").await.ends_with(seen));
        }
        sandbox.set_egress(&Egress::default()).await.unwrap();
        get(&mut stream, "api.test\r\nConnection: close").await;
        let mut rest = String::new();
        stream.read_to_string(&mut rest).await.unwrap();
        assert!(rest.ends_with("[]"), "{rest}");
    });
}

#[test]
fn another_protocol_on_443_still_works_when_the_server_speaks_first() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &api_secret()).await;
        let mut stream = sandbox.connect(GREETER, 443).await.unwrap();
        assert_eq!(read_past(&mut stream, "\n").await, format!("{HOST}\n"));
        assert_echoes(&mut stream).await;
    });
}
