//! The guest's resolver.

use aenv_types::network::{Egress, GATEWAY_ADDRESS};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};

use crate::guest::Sandbox;
use crate::internet::{API, RESOLVER, read_framed, write_framed};
use crate::world::{HOST, denying, nets, offline, only_domains, world};

fn query(name: &str) -> Vec<u8> {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(name).unwrap(), RecordType::A));
    query.to_vec().unwrap()
}

async fn by_udp(sandbox: &Sandbox, name: &str) -> Message {
    let (socket, query) = (sandbox.guest.namespace.udp("0.0.0.0", 0), query(name));
    socket.send_to(&query, (GATEWAY_ADDRESS, 53)).await.unwrap();
    let mut reply = Vec::with_capacity(4096);
    socket.recv_buf(&mut reply).await.unwrap();
    assert_eq!(reply[..2], query[..2]);
    Message::from_vec(&reply).unwrap()
}

async fn by_tcp(sandbox: &Sandbox, name: &str) -> Message {
    let mut stream = sandbox.connect(&GATEWAY_ADDRESS.to_string(), 53).await.unwrap();
    write_framed(&mut stream, &query(name)).await;
    Message::from_vec(&read_framed(&mut stream).await).unwrap()
}

#[test]
fn names_resolve_by_udp_and_long_answers_by_tcp() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &denying(&["192.0.2.0/24"])).await;
        let reply = by_udp(&sandbox, "aPi.TesT.").await;
        assert_eq!(reply.answers[0].data.to_string(), API);
        assert_eq!(reply.queries[0].name.to_ascii(), "aPi.TesT.");
        assert_eq!(
            by_udp(&sandbox, "no.test.").await.metadata.response_code,
            ResponseCode::NXDomain
        );
        assert!(by_udp(&sandbox, "many.test.").await.metadata.truncation);
        assert_eq!(by_tcp(&sandbox, "many.test.").await.answers.len(), 200);
    });
}

#[test]
fn the_c_library_resolves_through_the_gateway() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &only_domains(&["api.test"])).await;
        let file = world.dir.path().join("resolv.conf");
        std::fs::write(&file, format!("nameserver {GATEWAY_ADDRESS}\n")).unwrap();
        let look_up = |name: &str| {
            let script = "mount --bind \"$0\" /etc/resolv.conf && getent -s dns hosts \"$1\"";
            let arguments = ["--mount", "sh", "-c", script, file.to_str().unwrap(), name];
            sandbox.guest.namespace.run("unshare", &arguments)
        };
        assert!(look_up("api.test").unwrap().starts_with(API));
        assert!(look_up("other.test").is_err());
    });
}

#[test]
fn with_the_internet_denied_no_question_leaves() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &offline()).await;
        let headers = [("api.test".to_owned(), vec![("a".to_owned(), "b".to_owned())])].into();
        for egress in [
            offline(),
            denying(&["0.0.0.0/1", "128.0.0.0/1"]),
            Egress { allow: nets(&[API]), ..offline() },
            Egress { headers, ..offline() },
        ] {
            sandbox.set_egress(&egress).await.unwrap();
            for reply in [by_udp(&sandbox, "api.test.").await, by_tcp(&sandbox, "api.test.").await]
            {
                assert_eq!(reply.metadata.response_code, ResponseCode::NXDomain);
            }
            assert!(sandbox.connect(&RESOLVER.to_string(), 53).await.is_err());
        }
        assert_eq!(world.internet.questions(), [""; 0]);
    });
}

#[test]
fn with_a_domain_list_only_its_names_leave() {
    world(async |world| {
        let egress = only_domains(&["api.test", "*.wild.test"]);
        let sandbox = Sandbox::start(&world.network().await, &egress).await;
        for name in
            ["x.api.test.", "wild.test.", "xwild.test.", "api.test.x.", r"x\.wild.test.", "."]
        {
            assert!(by_udp(&sandbox, name).await.answers.is_empty(), "{name}");
        }
        for name in ["API.test.", "a.b.wild.test."] {
            assert_eq!(by_udp(&sandbox, name).await.answers.len(), 1, "{name}");
        }
        assert_eq!(world.internet.questions(), ["api.test.", "a.b.wild.test."]);
    });
}

#[test]
fn a_dead_resolver_is_passed_over_and_nonsense_stops_nothing() {
    world(async |world| {
        let resolvers = vec![format!("{HOST}:53").parse().unwrap(), (RESOLVER, 53).into()];
        let network = world.serving(world.config(), resolvers).await;
        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        let socket = sandbox.guest.namespace.udp("0.0.0.0", 0);
        for nonsense in [&[][..], &[0xc0; 1400], &query("api.test.")[..15], &[0; 12]] {
            socket.send_to(nonsense, (GATEWAY_ADDRESS, 53)).await.unwrap();
        }
        assert_eq!(by_udp(&sandbox, "api.test.").await.answers.len(), 1);
    });
}

#[test]
fn a_guest_that_holds_too_many_connections_is_reset_and_can_still_resolve() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &Egress::default()).await;
        let (gateway, mut held) = (GATEWAY_ADDRESS.to_string(), Vec::new());
        for _ in 0..16 {
            held.push(sandbox.connect(&gateway, 53).await.unwrap());
        }
        if let Ok(mut extra) = sandbox.connect(&gateway, 53).await {
            crate::guest::assert_reset(&mut extra).await;
        }
        assert_eq!(by_udp(&sandbox, "api.test.").await.answers.len(), 1);
    });
}
