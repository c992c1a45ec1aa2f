//! What a guest reaches by address.

use aenv_net::{Config, Network, StartError};
use aenv_types::network::{Egress, GUEST_ADDRESS};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::guest::{Sandbox, assert_echoes, assert_reset, read_past};
use crate::internet::{API, ECHO, MIRROR, OTHER, serve_echo};
use crate::world::{HOST, Namespace, denying, nets, offline, world};

#[test]
fn a_guest_reaches_the_internet_from_the_hosts_address() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &Egress::default()).await;
        let mut stream = sandbox.connect(API, ECHO).await.unwrap();
        assert_eq!(read_past(&mut stream, "\n").await, format!("{HOST}\n"));
        assert!(sandbox.reaches_by_udp(API).await);
    });
}

#[test]
fn segments_fit_the_hosts_narrowest_link() {
    world(async |world| {
        world.host.sh("ip link set wan mtu 1280");
        let sandbox = Sandbox::start(&world.network().await, &Egress::default()).await;
        let listener = world.internet.namespace.listen(API, 9);
        let mut near = sandbox.connect(API, 9).await.unwrap();
        let mut far = listener.accept().await.unwrap().0;
        for stream in [&near, &far] {
            let mut size = 0_u32;
            let (fd, mut length) = (std::os::fd::AsRawFd::as_raw_fd(stream), 4);
            let value = (&raw mut size).cast();
            // SAFETY: the value has the length given.
            unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_MAXSEG, value, &mut length) };
            assert!((1200..=1240).contains(&size), "{size}");
        }
        let (sent, mut got) = (vec![7; 1 << 20], vec![0; 1 << 20]);
        tokio::try_join!(far.write_all(&sent), near.read_exact(&mut got)).unwrap();
        assert!(sent == got);
    });
}

#[test]
fn no_allow_list_opens_the_host_a_private_range_or_another_sandbox() {
    world(async |world| {
        let network = world.network().await;
        serve_echo(world.host.listen("0.0.0.0", ECHO));
        let everything = Egress { allow: nets(&["0.0.0.0/0"]), ..Egress::default() };
        let sandbox = Sandbox::start(&network, &everything).await;
        let _other = Sandbox::start(&network, &everything).await;
        let private = [MIRROR, "100.77.0.1", "172.27.0.1", "192.168.77.1"];
        let veths = ["169.254.192.0", "169.254.192.1", "169.254.192.2", "169.254.192.3"];
        for address in private.into_iter().chain([HOST]) {
            world.host.connect(address, ECHO).await.unwrap();
        }
        for address in private.into_iter().chain(veths).chain([HOST]) {
            assert!(!sandbox.reaches(address).await, "{address}");
            assert!(!sandbox.reaches_by_udp(address).await, "{address}");
        }
    });
}

#[test]
fn both_rule_sets_ban_link_local_loopback_and_multicast() {
    world(async |world| {
        let link = world.network().await.take(&Egress::default()).await.unwrap();
        let inside = Namespace::of(link.namespace());
        for rules in [
            inside.sh("nft list chain ip aenv egress"),
            world.host.sh("nft list chain ip aenv-test outbound"),
        ] {
            let ban = rules.lines().find(|line| line.contains("ip daddr {")).unwrap();
            assert!(ban.ends_with("jump refuse"), "{rules}");
            for range in ["169.254.0.0/16", "168.63.129.16", "127.0.0.0/8", "224.0.0.0/3"] {
                assert!(ban.contains(range), "{range} in {rules}");
            }
        }
        assert_eq!(inside.sh("ip -6 address show scope link"), "");
    });
}

#[test]
fn the_operator_opens_ranges_that_a_sandbox_can_still_deny() {
    world(async |world| {
        let network = world.opening(&["10.77.0.0/28", HOST, "169.254.128.0/17"]).await;
        serve_echo(world.host.listen("0.0.0.0", ECHO));
        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        assert!(sandbox.reaches(MIRROR).await && sandbox.reaches(HOST).await);
        assert!(!sandbox.reaches("10.77.0.16").await && !sandbox.reaches("169.254.192.0").await);
        sandbox.set_egress(&offline()).await.unwrap();
        assert!(!sandbox.reaches(MIRROR).await && !sandbox.reaches(HOST).await);

        for range in ["127.0.0.1", "fd00::/8"] {
            let refused = Network::start(Config { open_ranges: nets(&[range]), ..world.config() });
            assert!(matches!(refused.await, Err(StartError::OpenRange(_))));
        }
    });
}

#[test]
fn allowing_beats_denying_and_every_refusal_is_answered() {
    world(async |world| {
        let egress = Egress { allow: nets(&[API]), ..offline() };
        let sandbox = Sandbox::start(&world.network().await, &egress).await;
        assert!(sandbox.reaches(API).await && sandbox.reaches_by_udp(API).await);
        for _ in 0..100 {
            assert!(!sandbox.reaches(OTHER).await && !sandbox.reaches_by_udp(OTHER).await);
        }
    });
}

#[test]
fn a_deny_list_of_thousands_holds_to_its_last_entry() {
    world(async |world| {
        let filler =
            (0..10_000_u32).map(|n| std::net::IpAddr::from((0x0b00_0000 + 2 * n).to_be_bytes()));
        let mut egress = denying(&[OTHER]);
        egress.deny.extend(filler.map(ipnet::IpNet::from));
        let sandbox = Sandbox::start(&world.network().await, &egress).await;
        assert!(sandbox.reaches(API).await && !sandbox.reaches(OTHER).await);
    });
}

#[test]
fn a_new_policy_cuts_the_idle_connections_it_forbids_and_no_others() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &Egress::default()).await;
        let (mut kept, mut cut) = (sandbox.echo(API).await, sandbox.echo(OTHER).await);
        sandbox.set_egress(&denying(&[OTHER])).await.unwrap();
        assert_reset(&mut cut).await;
        assert_echoes(&mut kept).await;
        sandbox.set_egress(&Egress::default()).await.unwrap();
        assert!(sandbox.reaches(OTHER).await);
        assert_echoes(&mut kept).await;
    });
}

#[test]
fn a_packet_with_another_source_goes_nowhere() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &Egress::default()).await;
        sandbox.guest.namespace.sh("ip address add 203.0.113.99/32 dev eth0");
        let receiver = world.internet.namespace.udp(API, 9);
        for source in ["203.0.113.99", &GUEST_ADDRESS.to_string()] {
            let socket = sandbox.guest.namespace.udp(source, 0);
            socket.send_to(source.as_bytes(), (API, 9)).await.unwrap();
        }
        let mut first = Vec::with_capacity(32);
        receiver.recv_buf(&mut first).await.unwrap();
        assert_eq!(first, GUEST_ADDRESS.to_string().as_bytes());
    });
}
