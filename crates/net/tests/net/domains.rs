//! What a guest reaches by name.

use aenv_net::{EgressError, check_egress};
use aenv_types::network::{Egress, GATEWAY_ADDRESS};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::guest::{Sandbox, assert_reset, read_past};
use crate::internet::{API, MIRROR, OTHER, serve_echo};
use crate::world::{HOST, nets, only_domains, world};

pub async fn get(stream: &mut TcpStream, host: &str) {
    stream.write_all(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
}

#[test]
fn allowed_names_are_reached_on_80_and_443_with_the_sites_own_certificate() {
    world(async |world| {
        let egress = only_domains(&["api.test", "*.wild.test"]);
        let sandbox = Sandbox::start(&world.network().await, &egress).await;
        for scheme in ["http", "https"] {
            let fetch = |address, name: &str| {
                sandbox.curl(world, "internet", address, &[&format!("{scheme}://{name}/")])
            };
            assert_eq!(fetch(API, "api.test").unwrap(), format!("{API} api.test []"));
            assert_eq!(fetch(OTHER, "a.wild.test").unwrap(), format!("{OTHER} a.wild.test []"));
            for name in ["other.test", "wild.test", OTHER] {
                assert!(fetch(OTHER, name).unwrap_err().contains("reset"), "{name}");
            }
        }
        assert_eq!(world.internet.requests().len(), 4);
        assert!(world.internet.questions().iter().all(|name| name != "other.test."));
        assert!(!sandbox.reaches(API).await);
    });
}

#[test]
fn an_allowed_name_does_not_open_an_address_of_the_guests_choice() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &only_domains(&["api.test"])).await;
        for url in ["http://api.test/", "https://api.test/"] {
            let page = sandbox.curl(world, "internet", OTHER, &[url]).unwrap();
            assert_eq!(page, format!("{API} api.test []"));
        }
        if let Ok(mut direct) = sandbox.connect(&GATEWAY_ADDRESS.to_string(), 3128).await {
            assert_reset(&mut direct).await;
        }
    });
}

#[test]
fn a_later_request_cannot_change_the_name() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &only_domains(&["api.test"])).await;
        let mut stream = sandbox.connect(API, 80).await.unwrap();
        get(&mut stream, "api.test").await;
        read_past(&mut stream, "[]").await;
        get(&mut stream, "other.test").await;
        assert!(read_past(&mut stream, "\n").await.starts_with("HTTP/1.1 421"));
        assert_eq!(world.internet.requests().len(), 1);
    });
}

#[test]
fn an_allowed_name_that_resolves_to_a_banned_address_is_refused() {
    world(async |world| {
        let names = ["mirror.test", "host.test", "loopback.test", "gateway.test"];
        let network = world.network().await;
        let sandbox = Sandbox::start(&network, &only_domains(&names)).await;
        serve_echo(world.host.listen("0.0.0.0", 443));
        serve_echo(world.host.listen("0.0.0.0", 80));
        serve_echo(sandbox.services.as_ref().unwrap().listen(80).unwrap());
        for name in names {
            let mut stream = sandbox.connect(API, 80).await.unwrap();
            get(&mut stream, name).await;
            assert_reset(&mut stream).await;
            let secure = sandbox.curl(world, "internet", API, &[&format!("https://{name}/")]);
            assert!(secure.unwrap_err().contains("reset"), "{name}");
        }
        assert_eq!(world.internet.requests(), [""; 0]);
        drop(sandbox);
        network.shutdown().await;

        let sandbox =
            Sandbox::start(&world.opening(&[MIRROR, HOST]).await, &only_domains(&names)).await;
        let page = sandbox.curl(world, "internet", MIRROR, &["https://mirror.test/"]);
        assert_eq!(page.unwrap(), format!("{MIRROR} mirror.test []"));
    });
}

#[test]
fn a_new_policy_cuts_the_proxied_connections_it_forbids_and_no_others() {
    world(async |world| {
        let both = only_domains(&["api.test", "other.test"]);
        let sandbox = Sandbox::start(&world.network().await, &both).await;
        let mut kept = sandbox.connect(API, 80).await.unwrap();
        let mut cut = sandbox.connect(OTHER, 80).await.unwrap();
        for (stream, name) in [(&mut kept, "api.test"), (&mut cut, "other.test")] {
            get(stream, name).await;
            read_past(stream, "[]").await;
        }
        sandbox.set_egress(&only_domains(&["api.test"])).await.unwrap();
        assert_reset(&mut cut).await;
        for egress in [Egress { allow: nets(&[API]), ..only_domains(&[]) }, Egress::default()] {
            sandbox.set_egress(&egress).await.unwrap();
            get(&mut kept, "api.test").await;
            read_past(&mut kept, "[]").await;
        }
    });
}

#[test]
fn a_bad_policy_is_refused_by_name_and_changes_nothing() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &Egress::default()).await;
        let header = |name: &str, value: &str| Egress {
            headers: [("a.test".into(), vec![(name.into(), value.into())])].into(),
            ..only_domains(&[])
        };
        for (egress, named) in [
            (only_domains(&["*"]), "\"*\""),
            (only_domains(&["a.*.test"]), "a.*.test"),
            (only_domains(&["https://a.test"]), "https://a.test"),
            (header("x y", "secret"), "x y"),
            (header("x-token", "secret\r\nx-other: 1"), "x-token"),
            (header("Content-Length", "1"), "Content-Length"),
        ] {
            let error = sandbox.set_egress(&egress).await.unwrap_err();
            assert!(matches!(error, EgressError::Invalid(_)) && check_egress(&egress).is_err());
            assert!(error.to_string().contains(named) && !error.to_string().contains("secret"));
        }
        assert!(sandbox.reaches(API).await);
    });
}
