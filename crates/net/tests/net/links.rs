//! A link's life, and the paths between the node and its guest.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use aenv_net::{Config, Network, TakeError};
use aenv_types::network::{Egress, GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_MAC, TAP_NAME};
use rustix::process::Uid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::guest::{self, Guest, Sandbox, assert_echoes, assert_reset, read_past};
use crate::internet::{API, ECHO, serve_echo};
use crate::world::{Namespace, offline, until, world};

#[test]
fn the_node_and_an_offline_guest_reach_each_other() {
    world(async |world| {
        let sandbox = Sandbox::start(&world.network().await, &offline()).await;
        serve_echo(sandbox.guest.namespace.listen("0.0.0.0", 443));
        let mut stream = sandbox.link.dialer().dial(443).await.unwrap();
        assert_eq!(read_past(&mut stream, "\n").await, format!("{GATEWAY_ADDRESS}\n"));
        assert!(stream.nodelay().unwrap());
        let closed = sandbox.link.dialer().dial(444).await.unwrap_err();
        assert_eq!(closed.kind(), ErrorKind::ConnectionRefused);

        serve_echo(sandbox.services.as_ref().unwrap().listen(ECHO).unwrap());
        let mut service = sandbox.echo(&GATEWAY_ADDRESS.to_string()).await;
        sandbox.set_egress(&offline()).await.unwrap();
        assert_echoes(&mut service).await;
        assert_echoes(&mut stream).await;
    });
}

#[test]
fn the_first_packet_after_a_vmm_attaches_is_the_syn_and_is_not_lost() {
    world(async |world| {
        let network = Network::start(Config { spare: 10, ..world.config() }).await.unwrap();
        until("the pool fills", || world.veths().len() == 10).await;
        let mut delays = Vec::new();
        // The first come from the pool; the rest are new, while others are made and torn down.
        for _ in 0..30 {
            let link = network.take(&Egress::default()).await.unwrap();
            let (dialer, inside) = (link.dialer(), Namespace::of(link.namespace()));
            let tap = guest::register(guest::attach(inside.enter(guest::open_tun), TAP_NAME));
            let attached = Instant::now();
            let mut frame = [0; 2048];
            tokio::select! {
                outcome = dialer.dial(80) => panic!("{outcome:?}"),
                length = guest::read_frame(&tap, &mut frame) => length.unwrap(),
            };
            delays.push(attached.elapsed());
            let ethernet = &frame[10..];
            assert_eq!(ethernet[..14], [&GUEST_MAC[..], &GATEWAY_MAC, &[8, 0]].concat());
            assert_eq!(ethernet[14 + 20 + 13], 0x02);
            let devices = inside.enter(|| std::fs::read_to_string("/proc/thread-self/net/dev"));
            let devices = devices.unwrap();
            let counters = devices.lines().find(|line| line.contains(TAP_NAME)).unwrap();
            assert_eq!(counters.split_whitespace().nth(12), Some("0"), "dropped: {counters}");
        }
        delays.sort();
        println!("attach to first packet: median {:?}, worst {:?}", delays[15], delays[29]);
        // A lost SYN, or a carrier that the kernel takes its time over, costs up to a second.
        assert!(delays[15] < Duration::from_millis(100), "{delays:?}");
        assert!(delays[29] < Duration::from_millis(950), "{delays:?}");
    });
}

#[test]
fn a_dial_waits_for_the_vmm() {
    world(async |world| {
        let link = world.network().await.take(&Egress::default()).await.unwrap();
        let (guest, dialer) = (Guest::boot(), link.dialer());
        serve_echo(guest.namespace.listen("0.0.0.0", ECHO));
        let (stream, _sandbox) =
            tokio::join!(biased; dialer.dial(ECHO), async { guest.run_on(link) });
        assert_eq!(read_past(&mut stream.unwrap(), "\n").await, format!("{GATEWAY_ADDRESS}\n"));
    });
}

#[test]
fn an_unprivileged_vmm_opens_the_tap_and_cannot_connect_out() {
    world(async |world| {
        let link = world.network().await.take(&Egress::default()).await.unwrap();
        let (inside, uid) = (Namespace::of(link.namespace()), link.uid());
        let vmm = std::thread::spawn(move || {
            rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&inside.0), None)
                .unwrap();
            let device = guest::open_tun();
            rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
            let _tap = guest::attach(device, TAP_NAME);
            std::net::TcpStream::connect((API, ECHO)).unwrap_err().kind()
        });
        assert_eq!(vmm.join().unwrap(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_dropped_link_fails_its_dialers_and_streams_and_leaves_nothing() {
    world(async |world| {
        let network = world.network().await;
        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        serve_echo(sandbox.guest.namespace.listen("0.0.0.0", ECHO));
        let dialer = sandbox.link.dialer();
        let mut stream = dialer.dial(ECHO).await.unwrap();
        read_past(&mut stream, "\n").await;
        let _outbound = sandbox.echo(API).await;
        let flows = || world.host.sh("cat /proc/net/nf_conntrack");
        assert!(flows().contains("169.254.192.1"));
        // The kernel takes a veth's peer with the namespace that holds it.
        Namespace::of(sandbox.link.namespace()).sh(&format!(
            "ip link add probe type veth peer name aenv-probe netns /proc/{}/fd/{}",
            std::process::id(),
            std::os::fd::AsRawFd::as_raw_fd(&world.host.0)
        ));

        drop(sandbox);
        assert_eq!(dialer.dial(ECHO).await.unwrap_err().kind(), ErrorKind::NotConnected);
        assert!(stream.read_u8().await.is_err());
        drop(stream);
        until("the namespace ends", || world.veths().is_empty()).await;
        assert!(!flows().contains("169.254.192.1"), "{}", flows());
    });
}

#[test]
fn a_connection_from_before_a_pause_is_reset() {
    world(async |world| {
        let network = world.network().await;
        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        let listener = sandbox.guest.namespace.listen("0.0.0.0", ECHO);
        let _dialled = sandbox.link.dialer().dial(ECHO).await.unwrap();
        let from_node = listener.accept().await.unwrap().0;
        let (writing, mut closing) = (sandbox.echo(API).await, sandbox.echo(API).await);

        let guest = sandbox.pause();
        until("the first link is gone", || world.veths().is_empty()).await;
        let sandbox = guest.run_on(network.take(&Egress::default()).await.unwrap());
        for mut stream in [writing, from_node] {
            let _ = stream.write_all(b"ping\n").await;
            assert!(stream.read_u8().await.is_err());
        }
        closing.shutdown().await.unwrap();
        assert_reset(&mut closing).await;
        assert!(sandbox.reaches(API).await);
    });
}

#[test]
fn the_pool_leaves_a_starting_guest_alone_and_then_refills() {
    world(async |world| {
        let network = Network::start(Config { spare: 4, ..world.config() }).await.unwrap();
        until("the pool fills", || world.veths().len() == 4).await;
        let taken = Instant::now();
        let link = network.take(&Egress::default()).await.unwrap();
        println!("take from the pool: {:?}", taken.elapsed());
        assert_eq!(link.slot(), 0);
        until("the pool refills", || world.veths().len() == 5).await;
        assert!(taken.elapsed() >= Duration::from_millis(300));

        let taken = Instant::now();
        let _link = network.take(&offline()).await.unwrap();
        println!("take from the pool, with a policy: {:?}", taken.elapsed());
    });
}

#[test]
fn servers_on_one_host_never_share_a_slot() {
    world(async |world| {
        let second = Network::start(Config { instance: "second".into(), ..world.config() });
        let networks = [world.network().await.network, second.await.unwrap()];
        let mut takes = tokio::task::JoinSet::new();
        for network in networks.iter().cycle().take(12) {
            let network = network.clone();
            takes.spawn(async move { network.take(&Egress::default()).await.unwrap() });
        }
        let links = takes.join_all().await;
        let slots: BTreeSet<_> = links.iter().map(|link| link.slot()).collect();
        assert_eq!(slots, (0..12).collect());

        networks[0].shutdown().await;
        assert_eq!(world.veths().len(), 6);
        assert!(matches!(networks[0].take(&offline()).await, Err(TakeError::ShutDown)));
        let started = Instant::now();
        let link = networks[1].take(&Egress::default()).await.unwrap();
        println!("take with no pool: {:?}", started.elapsed());
        assert!(Guest::boot().run_on(link).reaches(API).await);
    });
}

#[test]
fn one_guest_cannot_fill_the_hosts_table_of_tracked_connections() {
    world(async |world| {
        let network = world.network().await;
        let greedy = Sandbox::start(&network, &Egress::default()).await;
        let neighbour = Sandbox::start(&network, &Egress::default()).await;
        let socket = greedy.guest.namespace.udp("0.0.0.0", 0);

        for port in 1000..7000 {
            socket.send_to(b"ping", (API, port)).await.unwrap();
            if port % 20 == 0 {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        }

        assert!(!greedy.reaches(API).await && neighbour.reaches(API).await);
        let tracked = world.host.sh("cat /proc/sys/net/netfilter/nf_conntrack_count");
        assert!((4000..4200).contains(&tracked.trim().parse().unwrap()), "{tracked}");
    });
}
