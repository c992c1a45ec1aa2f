//! Living with the host's own settings and firewall.

use aenv_net::{Config, Network};
use aenv_types::network::Egress;

use crate::guest::{Guest, Sandbox};
use crate::internet::{API, ECHO, serve_echo};
use crate::world::{HOST, Namespace, World, until, world};

fn state(world: &World) -> String {
    world.host.sh("nft -s list ruleset; ip -br link; ip -4 route; cd /proc/sys/net/ipv4
         grep . ip_forward conf/all/accept_redirects conf/*/forwarding")
}

#[test]
fn after_the_last_shutdown_the_host_is_as_it_was() {
    world(async |world| {
        for forwarding in [0, 1] {
            world.host.sh(&format!(
                "cd /proc/sys/net/ipv4; echo {forwarding} > ip_forward
                 echo {forwarding} > conf/all/accept_redirects; echo 1 > conf/lo/forwarding"
            ));
            let before = state(world);
            let first = Network::start(Config { spare: 3, ..world.config() }).await.unwrap();
            let second = Network::start(Config { instance: "b".into(), ..world.config() });
            let second = second.await.unwrap();
            let held = Guest::boot().run_on(second.take(&Egress::default()).await.unwrap());
            first.shutdown().await;
            assert!(held.reaches(API).await);
            second.shutdown().await;
            assert_eq!(state(world), before);
        }
    });
}

#[test]
fn a_start_clears_what_a_crash_of_the_same_instance_left() {
    world(async |world| {
        let before = state(world);
        let crashed = world.network().await;
        // As when a VMM outlives its server.
        std::mem::forget(crashed.take(&Egress::default()).await.unwrap());
        drop(crashed);
        let other =
            Network::start(Config { instance: "b".into(), ..world.config() }).await.unwrap();
        let _link = other.take(&Egress::default()).await.unwrap();
        assert_eq!(world.veths().len(), 2);

        let network = world.network().await;
        assert_eq!(world.veths(), ["aenv1"]);
        other.shutdown().await;
        network.shutdown().await;
        assert_eq!(state(world), before);
    });
}

#[test]
fn a_host_routes_only_for_sandboxes_until_another_program_turns_forwarding_on() {
    world(async |world| {
        let neighbour = Namespace::new();
        let fd = std::os::fd::AsRawFd::as_raw_fd(&neighbour.0);
        world.host.sh(&format!(
            "ip link add lan type veth peer name lan netns /proc/{}/fd/{fd}
             ip address add 192.0.2.1/24 dev lan; ip link set lan up
             echo 0 > /proc/sys/net/ipv4/conf/lan/forwarding",
            std::process::id()
        ));
        neighbour.sh("ip address add 192.0.2.2/24 dev lan; ip link set lan up
                      ip route add default via 192.0.2.1");
        world.internet.namespace.sh(&format!("ip route add default via {HOST}"));
        let network = world.network().await;
        serve_echo(world.host.listen("192.0.2.1", ECHO));

        let (sender, receiver) =
            (neighbour.udp("0.0.0.0", 0), world.internet.namespace.udp(API, 9));
        sender.send_to(b"guarded", (API, 9)).await.unwrap();
        // Once this is answered, the host has dealt with the datagram.
        neighbour.connect("192.0.2.1", ECHO).await.unwrap();
        // Docker sets up its own firewall only if it finds this off.
        assert_eq!(world.host.sh("cat /proc/sys/net/ipv4/ip_forward").trim(), "0");
        world.host.sh("echo 1 > /proc/sys/net/ipv4/ip_forward");
        until("the guard goes", || !world.host.sh("nft list tables").contains("aenv_guard")).await;
        sender.send_to(b"unguarded", (API, 9)).await.unwrap();
        let mut first = Vec::with_capacity(32);
        receiver.recv_buf(&mut first).await.unwrap();
        assert_eq!(first, b"unguarded");

        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        world.host.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
        until("the guard returns", || state(world).contains("aenv0/forwarding:1")).await;
        assert!(sandbox.reaches(API).await && state(world).contains("aenv_guard"));
    });
}

#[test]
fn guests_get_out_where_iptables_drops_forwarded_packets() {
    world(async |world| {
        world.host.sh("iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -i docker0 -j ACCEPT");
        let rules = || world.host.sh("iptables-nft -S");
        let before = rules();
        let network = world.network().await;
        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        assert!(sandbox.reaches(API).await);
        assert!(rules().contains("-A FORWARD -i aenv+"), "{}", rules());

        world.host.sh("rules=$(iptables-nft-save); echo \"$rules\" | iptables-nft-restore");
        network.shutdown().await;
        assert_eq!(rules(), before);
    });
}

#[test]
fn the_rules_come_back_after_the_hosts_firewall_is_reloaded() {
    world(async |world| {
        let network = world.network().await;
        serve_echo(world.host.listen(HOST, ECHO));
        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        // These hold while the host has no rules.
        let inside = Namespace::of(sandbox.link.namespace());
        assert!(inside.sh("nft list chain ip aenv egress").contains(HOST));
        world.host.sh("nft flush ruleset; iptables-nft -P FORWARD DROP");
        assert!(!sandbox.reaches(HOST).await);
        until("the rules return", || world.host.sh("iptables-nft -S").contains("aenv+")).await;
        assert!(sandbox.reaches(API).await && !sandbox.reaches(HOST).await);
        assert!(world.host.sh("nft list table ip aenv_guard").contains("drop"));
    });
}

#[test]
fn an_address_that_the_host_gains_is_closed_without_the_hosts_rules() {
    const GAINED: &str = "192.0.2.77";
    world(async |world| {
        let network = world.network().await;
        let earlier = Sandbox::start(&network, &Egress::default()).await;
        world.host.sh(&format!("ip address add {GAINED}/32 dev lo"));
        serve_echo(world.host.listen(GAINED, ECHO));
        let rules = || Namespace::of(earlier.link.namespace()).sh("nft list chain ip aenv host");
        until("the sandbox's rules have it", || rules().contains(GAINED)).await;
        let later = Sandbox::start(&network, &Egress::default()).await;

        // The server would repair a flush of all rules, but does not notice one emptied chain.
        let tables = world.host.sh("nft list tables");
        let table = tables.split_whitespace().find(|name| name.starts_with("aenv-")).unwrap();
        world.host.sh(&format!("nft flush chain ip {table} input"));
        assert!(!earlier.reaches(GAINED).await && !later.reaches(GAINED).await);
        assert!(later.reaches(API).await);

        // With that rule gone too, nothing else stands in the way.
        Namespace::of(later.link.namespace()).sh("nft flush chain ip aenv host");
        assert!(later.reaches(GAINED).await);
    });
}

#[test]
fn guests_pass_a_final_reject_and_reach_an_opened_address_past_a_closed_input() {
    world(async |world| {
        world
            .host
            .sh("iptables-nft -P INPUT DROP; iptables-nft -A FORWARD -p udp --dport 9 -j DROP
             iptables-nft -A FORWARD -j REJECT --reject-with icmp-host-prohibited");
        let rules = || world.host.sh("iptables-nft -S");
        let before = rules();
        let network = world.opening(&[&format!("{HOST}/32")]).await;
        serve_echo(world.host.listen(HOST, ECHO));
        let sandbox = Sandbox::start(&network, &Egress::default()).await;
        assert!(sandbox.reaches(API).await && sandbox.reaches(HOST).await);
        assert!(rules().find("--dport 9") < rules().find("-A FORWARD -i aenv+"), "{}", rules());
        network.shutdown().await;
        assert_eq!(rules(), before);
    });
}

#[test]
fn a_range_that_the_operator_closes_is_closed() {
    world(async |world| {
        let closed_ranges = crate::world::nets(&[&format!("{API}/32")]);
        let network = world
            .serving(Config { closed_ranges, ..world.config() }, vec![([127, 0, 0, 1], 53).into()])
            .await;
        assert!(!Sandbox::start(&network, &Egress::default()).await.reaches(API).await);
    });
}
