//! A host with a route to an internet of the test's own, and to nothing else.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use aenv_net::{Authority, Config, Network, Resolvers, ServiceConfig, Services};
use aenv_types::network::Egress;
use ipnet::IpNet;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

use crate::internet::{self, Internet};

/// The host's public address.
pub const HOST: &str = "198.51.100.1";
pub const PATIENCE: Duration = Duration::from_secs(20);

pub struct World {
    pub host: Namespace,
    pub internet: Internet,
    pub authority: Authority,
    pub dir: TempDir,
}

/// A network, with the services that the daemon would give its links.
pub struct Served {
    pub network: Network,
    pub services: Services,
}

impl std::ops::Deref for Served {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

pub fn world(test: impl AsyncFnOnce(&World)) {
    let run = || {
        // The runtime's workers are in neither the machine's namespace nor the host's.
        unshare();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let host = unshare();
        runtime.unwrap().block_on(async {
            let dir = TempDir::new().unwrap();
            let authority = Authority::load_or_create(dir.path(), "node").unwrap();
            let internet = Internet::start(&host, dir.path());
            let world = World { host, internet, authority, dir };
            tokio::time::timeout(3 * PATIENCE, test(&world)).await.expect("the test hangs");
        });
    };
    let before = Namespace::current();
    run();
    before.join();
}

impl World {
    pub fn config(&self) -> Config {
        let (mirrors, open_ranges, closed_ranges) = Default::default();
        Config {
            mirrors,
            instance: "test".into(),
            open_ranges,
            closed_ranges,
            spare: 0,
            rate: None,
        }
    }

    pub async fn serving(&self, config: Config, resolvers: Vec<SocketAddr>) -> Served {
        let root =
            CertificateDer::from_pem_slice(self.internet.authority.certificate_pem().as_bytes());
        let services = Services::new(ServiceConfig {
            open_ranges: config.open_ranges.clone(),
            closed_ranges: config.closed_ranges.clone(),
            mirrors: config.mirrors.clone(),
            resolvers: Resolvers::or_the_systems(resolvers).unwrap(),
            authority: self.authority.to_pem(),
            upstream_roots: vec![root.unwrap().to_vec()],
        });
        Served { services: services.unwrap(), network: Network::start(config).await.unwrap() }
    }

    pub async fn network(&self) -> Served {
        self.opening(&[]).await
    }

    pub async fn opening(&self, ranges: &[&str]) -> Served {
        let config = Config { open_ranges: nets(ranges), ..self.config() };
        self.serving(config, vec![(internet::RESOLVER, 53).into()]).await
    }

    pub fn veths(&self) -> Vec<String> {
        let devices = self.host.enter(|| std::fs::read_to_string("/proc/thread-self/net/dev"));
        let devices = devices.unwrap();
        let names = devices.lines().filter_map(|line| Some(line.trim().split_once(':')?.0));
        names.filter(|name| name.starts_with("aenv")).map(str::to_owned).collect()
    }
}

pub struct Namespace(pub OwnedFd);

impl Namespace {
    pub fn new() -> Namespace {
        Namespace::current().enter(unshare)
    }

    pub fn of(descriptor: impl AsFd) -> Namespace {
        Namespace(descriptor.as_fd().try_clone_to_owned().unwrap())
    }

    fn current() -> Namespace {
        Namespace(File::open("/proc/thread-self/ns/net").unwrap().into())
    }

    fn join(&self) {
        move_into_link_name_space(self.0.as_fd(), None).unwrap();
    }

    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = Namespace::current();
        self.join();
        let value = work();
        before.join();
        value
    }

    /// Returns what it printed, or on failure what it complained.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<String, String> {
        let mut command = Command::new(program);
        let output = self.enter(|| command.args(arguments).stdin(Stdio::null()).output().unwrap());
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    pub fn sh(&self, script: &str) -> String {
        self.run("sh", &["-ec", script]).unwrap()
    }

    pub fn tcp(&self) -> TcpSocket {
        self.enter(TcpSocket::new_v4).unwrap()
    }

    pub async fn connect(&self, address: &str, port: u16) -> std::io::Result<TcpStream> {
        self.tcp().connect(SocketAddr::new(address.parse().unwrap(), port)).await
    }

    pub fn listen(&self, address: &str, port: u16) -> tokio::net::TcpListener {
        let socket = self.tcp();
        socket.bind(SocketAddr::new(address.parse().unwrap(), port)).unwrap();
        socket.listen(1024).unwrap()
    }

    pub fn udp(&self, address: &str, port: u16) -> UdpSocket {
        let socket = self.enter(|| std::net::UdpSocket::bind((address, port))).unwrap();
        socket.set_nonblocking(true).unwrap();
        UdpSocket::from_std(socket).unwrap()
    }
}

fn unshare() -> Namespace {
    // SAFETY: the descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("these tests run as root");
    Namespace::current()
}

pub fn nets(ranges: &[&str]) -> Vec<IpNet> {
    let parse = |text: &&str| text.parse().or_else(|_| format!("{text}/32").parse()).unwrap();
    ranges.iter().map(parse).collect()
}

pub fn denying(ranges: &[&str]) -> Egress {
    Egress { deny: nets(ranges), ..Egress::default() }
}

pub fn offline() -> Egress {
    denying(&["0.0.0.0/0"])
}

pub fn only_domains(domains: &[&str]) -> Egress {
    Egress { allow_domains: domains.iter().map(ToString::to_string).collect(), ..offline() }
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
