//! A guest is a namespace with a tap, and its VMM a task that copies frames between two taps.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use aenv_net::{EgressError, Link, Serving};
use aenv_types::network::{
    Egress, GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH, TAP_NAME,
};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use crate::internet::ECHO;
use crate::world::{Namespace, Served, World};

type Tap = Arc<AsyncFd<File>>;

pub struct Guest {
    pub namespace: Namespace,
    tap: Tap,
}

pub struct Sandbox {
    pub guest: Guest,
    pub link: Link,
    pub services: Option<Serving>,
    _vmm: AbortOnDropHandle<()>,
}

impl Guest {
    pub fn boot() -> Guest {
        let namespace = Namespace::new();
        let tap = register(attach(namespace.enter(open_tun), "eth0"));
        let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        namespace.sh(&format!(
            "ip link set lo up
             ip link set eth0 address {mac} up
             ip address add {GUEST_ADDRESS}/{PREFIX_LENGTH} dev eth0
             ip route add default via {GATEWAY_ADDRESS}"
        ));
        Guest { namespace, tap }
    }

    pub fn run_on(self, link: Link) -> Sandbox {
        let outer = register(attach(Namespace::of(link.namespace()).enter(open_tun), TAP_NAME));
        let inner = self.tap.clone();
        let vmm = tokio::spawn(async move {
            tokio::join!(pump(&inner, &outer), pump(&outer, &inner));
        });
        Sandbox { guest: self, link, services: None, _vmm: AbortOnDropHandle::new(vmm) }
    }
}

impl Sandbox {
    pub async fn start(network: &Served, egress: &Egress) -> Sandbox {
        let link = network.take(egress).await.unwrap();
        let services = network.services.serve(Namespace::of(link.namespace()).0, egress).unwrap();
        Sandbox { services: Some(services), ..Guest::boot().run_on(link) }
    }

    pub async fn set_egress(&self, egress: &Egress) -> Result<(), EgressError> {
        self.link.set_egress(egress).await?;
        Ok(self.services.as_ref().unwrap().set_egress(egress)?)
    }

    pub fn pause(self) -> Guest {
        self.guest
    }

    pub async fn connect(&self, address: &str, port: u16) -> io::Result<TcpStream> {
        self.guest.namespace.connect(address, port).await
    }

    /// An echo connection, past its greeting.
    pub async fn echo(&self, address: &str) -> TcpStream {
        let mut stream = self.connect(address, ECHO).await.unwrap();
        read_past(&mut stream, "\n").await;
        stream
    }

    /// Fails the test unless the answer is a connection or a refusal.
    pub async fn reaches(&self, address: &str) -> bool {
        let outcome = self.connect(address, ECHO).await;
        outcome.map_err(|error| assert_eq!(error.kind(), ErrorKind::ConnectionRefused)).is_ok()
    }

    pub async fn reaches_by_udp(&self, address: &str) -> bool {
        let socket = self.guest.namespace.udp("0.0.0.0", 0);
        socket.connect((address, ECHO)).await.unwrap();
        socket.send(b"ping").await.unwrap();
        let outcome = socket.recv(&mut [0; 4]).await;
        outcome.map_err(|error| assert_eq!(error.kind(), ErrorKind::HostUnreachable)).is_ok()
    }

    /// Connects to `address` whatever the URL's name, and trusts only the authority `trusted`.
    pub fn curl(
        &self,
        world: &World,
        trusted: &str,
        address: &str,
        arguments: &[&str],
    ) -> Result<String, String> {
        let roots = world.dir.path().join(format!("{trusted}.crt"));
        let (roots, route) = (roots.to_str().unwrap(), format!("::{address}:"));
        let fixed = ["-q", "-sSm20", "--noproxy", "*", "--cacert", roots, "--connect-to", &route];
        self.guest.namespace.run("curl", &[&fixed, arguments].concat())
    }
}

pub async fn read_past(stream: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        text.push(stream.read_u8().await.unwrap_or_else(|e| panic!("{e} after {text:?}")).into());
    }
    text
}

pub async fn assert_echoes(stream: &mut TcpStream) {
    stream.write_all(b"ping\n").await.unwrap();
    assert_eq!(read_past(stream, "\n").await, "ping\n");
}

pub async fn assert_reset(stream: &mut TcpStream) {
    assert_eq!(stream.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

pub fn open_tun() -> File {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun").unwrap()
}

pub fn attach(device: File, name: &str) -> File {
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    let flags = u16::try_from(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR).unwrap();
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the buffer has the size and layout of an `ifreq`.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
    device
}

pub fn register(tap: File) -> Tap {
    // SAFETY: a `File` owns its descriptor.
    Arc::new(unsafe { AsyncFd::register(tap) }.unwrap())
}

pub async fn read_frame(tap: &Tap, frame: &mut [u8]) -> io::Result<usize> {
    tap.async_io(Interest::READABLE, |mut tap| tap.read(frame)).await
}

async fn pump(from: &Tap, to: &Tap) {
    let mut frame = [0; 2048];
    while let Ok(length) = read_frame(from, &mut frame).await {
        let _ = to.get_ref().write(&frame[..length]);
    }
}
