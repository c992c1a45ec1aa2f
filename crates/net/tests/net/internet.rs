//! One namespace that answers on every address of a few ranges, with a resolver and web sites.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_net::Authority;
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record};
use http::{Request, Response};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::world::{HOST, Namespace};

pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
pub const API: &str = "203.0.113.10";
pub const OTHER: &str = "203.0.113.11";
/// Its port 443 is an echo server that greets first.
pub const GREETER: &str = "203.0.113.12";
pub const MIRROR: &str = "10.77.0.5";
/// TCP greets with the client's address on a line, then echoes. UDP echoes.
pub const ECHO: u16 = 7;

type Log = Arc<Mutex<Vec<String>>>;

pub struct Internet {
    pub namespace: Namespace,
    /// Signs the sites' certificate, which covers every name here but `forged.test`.
    pub authority: Authority,
    questions: Log,
    requests: Log,
}

impl Internet {
    pub fn start(host: &Namespace, dir: &Path) -> Internet {
        let namespace = Namespace::new();
        let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.0.as_raw_fd());
        host.sh(&format!(
            "echo 0 > /proc/sys/net/ipv4/ip_forward
             ip link set lo up
             ip link add wan type veth peer name wan netns {path}
             ip address add {HOST}/24 dev wan
             ip link set wan up
             ip route add default via {RESOLVER}"
        ));
        namespace.sh(&format!(
            "ip link set lo up
             ip address add {RESOLVER}/24 dev wan
             ip link set wan up
             for range in 203.0.113.0/24 10.77.0.0/24 100.77.0.0/24 172.27.0.0/24 192.168.77.0/24
             do ip route add local $range dev lo; done"
        ));
        host.sh("until ip link show wan | grep -q 'state UP'; do :; done");

        let authority = Authority::load_or_create(dir, "internet").unwrap();
        let internet =
            Internet { namespace, authority, questions: Log::default(), requests: Log::default() };
        internet.serve_echo();
        internet.serve_names();
        internet.serve_sites();
        internet
    }

    /// The names that the resolver was asked, but for the root, with which it is probed.
    pub fn questions(&self) -> Vec<String> {
        self.questions.lock().unwrap().iter().filter(|name| *name != ".").cloned().collect()
    }

    /// The requests that the sites got, as they also tell the client.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }

    fn serve_echo(&self) {
        serve_echo(self.namespace.listen("0.0.0.0", ECHO));
        serve_echo(self.namespace.listen(GREETER, 443));
        for address in [API, OTHER] {
            let socket = self.namespace.udp(address, ECHO);
            tokio::spawn(async move {
                let mut datagram = [0; 2048];
                while let Ok((length, peer)) = socket.recv_from(&mut datagram).await {
                    socket.send_to(&datagram[..length], peer).await.unwrap();
                }
            });
        }
    }

    fn serve_names(&self) {
        let (socket, log) = (self.namespace.udp(&RESOLVER.to_string(), 53), self.questions.clone());
        tokio::spawn(async move {
            let mut datagram = [0; 2048];
            while let Ok((length, peer)) = socket.recv_from(&mut datagram).await {
                socket.send_to(&answer(&datagram[..length], 1232, &log), peer).await.unwrap();
            }
        });
        let log = self.questions.clone();
        accept(self.namespace.listen("0.0.0.0", 53), move |mut stream| {
            let log = log.clone();
            async move {
                let query = read_framed(&mut stream).await;
                write_framed(&mut stream, &answer(&query, usize::MAX, &log)).await;
            }
        });
    }

    fn serve_sites(&self) {
        let names = ["api.test", "other.test", "mirror.test", "*.wild.test", "*.b.wild.test"];
        let tls = acceptor(&self.authority, &names);
        for address in [API, OTHER, MIRROR] {
            let log = self.requests.clone();
            accept(self.namespace.listen(address, 80), move |s| site(s, address, log.clone()));
            let (log, tls) = (self.requests.clone(), tls.clone());
            accept(self.namespace.listen(address, 443), move |stream| {
                let (log, handshake) = (log.clone(), tls.accept(stream));
                async move {
                    if let Ok(stream) = handshake.await {
                        site(stream, address, log).await;
                    }
                }
            });
        }
    }
}

pub fn acceptor(authority: &Authority, names: &[&str]) -> TlsAcceptor {
    let key = authority.issue(&names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    Arc::new(config).into()
}

pub fn accept<F>(listener: TcpListener, serve: impl Fn(TcpStream) -> F + Send + 'static)
where
    F: Future<Output = ()> + Send + 'static,
{
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
}

pub fn serve_echo(listener: TcpListener) {
    accept(listener, |mut stream| async move {
        let Ok(peer) = stream.peer_addr() else { return };
        let _ = stream.write_all(format!("{}\n", peer.ip()).as_bytes()).await;
        echo(stream).await;
    });
}

async fn echo(stream: impl AsyncRead + AsyncWrite) {
    let (mut from, mut to) = tokio::io::split(stream);
    let _ = tokio::io::copy(&mut from, &mut to).await;
}

fn answer(query: &[u8], room: usize, log: &Log) -> Vec<u8> {
    let mut reply = Message::from_vec(query).unwrap().into_response();
    let name = reply.queries[0].name.clone();
    log.lock().unwrap().push(name.to_ascii());
    let addresses = match name.to_ascii().as_str() {
        "api.test." | "forged.test." => vec![API.to_owned()],
        name if name == "other.test." || name.ends_with("wild.test.") => vec![OTHER.to_owned()],
        "mirror.test." => vec![MIRROR.to_owned()],
        "host.test." => vec![HOST.to_owned()],
        "loopback.test." => vec!["127.0.0.1".to_owned()],
        "gateway.test." => vec![aenv_types::network::GATEWAY_ADDRESS.to_string()],
        "many.test." => (1..=200).map(|n| format!("203.0.113.{n}")).collect(),
        _ => vec![],
    };
    if addresses.is_empty() {
        reply.metadata.response_code = ResponseCode::NXDomain;
    }
    for address in addresses {
        let data = RData::A(address.parse::<Ipv4Addr>().unwrap().into());
        reply.add_answer(Record::from_rdata(name.clone(), 60, data));
    }
    let bytes = reply.to_vec().unwrap();
    if bytes.len() > room { reply.truncate().to_vec().unwrap() } else { bytes }
}

pub async fn read_framed(stream: &mut TcpStream) -> Vec<u8> {
    let mut message = vec![0; stream.read_u16().await.unwrap().into()];
    stream.read_exact(&mut message).await.unwrap();
    message
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) {
    stream.write_u16(message.len().try_into().unwrap()).await.unwrap();
    stream.write_all(message).await.unwrap();
}

/// `/echo` streams the body back, `/upgrade` becomes an echo, and any other path describes the
/// request as `ADDRESS HOST [TOKENS]`.
pub async fn site(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    at: &str,
    log: Log,
) {
    let serve = |mut request: Request<Incoming>| {
        let headers = request.headers();
        let tokens: Vec<_> = headers.get_all("x-token").iter().flat_map(|v| v.to_str()).collect();
        let line = format!("{at} {} [{}]", headers["host"].to_str().unwrap(), tokens.join(","));
        log.lock().unwrap().push(line.clone());
        let response = match request.uri().path() {
            "/echo" => Response::builder().body(Either::Left(request.into_body())),
            "/upgrade" => {
                let upgraded = hyper::upgrade::on(&mut request);
                tokio::spawn(async { echo(TokioIo::new(upgraded.await.unwrap())).await });
                let head = Response::builder().status(101).header("connection", "upgrade");
                head.header("upgrade", "echo").body(Either::Right(Full::default()))
            }
            _ => Response::builder().body(Either::Right(Full::<Bytes>::from(line))),
        };
        async { Ok::<_, Infallible>(response.unwrap()) }
    };
    let _ = hyper::server::conn::http1::Builder::new()
        .serve_connection(TokioIo::new(stream), hyper::service::service_fn(serve))
        .with_upgrades()
        .await;
}
