//! Asking the host's resolvers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::timeout;

use super::{PORT, edns, read_framed, write_framed};
use crate::health::{Finding, Health};
use crate::namespace::Namespace;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const ROUNDS: usize = 2;

/// The DNS servers that the guests' queries are passed on to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolvers {
    servers: Vec<SocketAddr>,
    /// The operator has named the servers, and so expects them to answer. A host that has no
    /// network may list resolvers that never do.
    are_named: bool,
}

impl Resolvers {
    /// Uses the servers in `named`, or if it is empty those of `/etc/resolv.conf`.
    pub fn or_the_systems(named: Vec<SocketAddr>) -> io::Result<Self> {
        let are_named = !named.is_empty();
        Ok(Self { servers: if are_named { named } else { system_resolvers()? }, are_named })
    }
}

#[derive(Debug)]
pub struct Upstream {
    host: Namespace,
    resolvers: Resolvers,
    health: Health,
    has_learned: AtomicBool,
    /// The server that answered last, so that a dead one delays one query and not each.
    preferred: AtomicUsize,
}

impl Upstream {
    pub fn new(host: Namespace, resolvers: Resolvers) -> Upstream {
        let (health, has_learned, preferred) = Default::default();
        Upstream { host, resolvers, health, has_learned, preferred }
    }

    /// Probes once in the background while the resolvers work, so that a later failure is known
    /// to be one.
    pub fn learn_health(self: &Arc<Self>) {
        if !self.has_learned.swap(true, Ordering::Relaxed) {
            let upstream = Arc::clone(self);
            tokio::spawn(async move { upstream.failure().await });
        }
    }

    /// Says what is wrong if the resolvers cannot name the root's servers. Each is asked only once,
    /// so the probe has failed by the time that a look-up has run out of tries.
    pub async fn failure(&self) -> Option<String> {
        let probe = async {
            match self.ask_each(&Name::root(), RecordType::NS, 1).await {
                Ok(answer) if is_final(&answer) => Finding::Good,
                Ok(answer) => Finding::Doubtful(answer.metadata.response_code.to_string()),
                Err(error) if self.resolvers.are_named => Finding::Bad(error.to_string()),
                Err(error) => Finding::Doubtful(error.to_string()),
            }
        };
        self.health.failure(probe).await
    }

    pub async fn ask(&self, name: &Name, kind: RecordType) -> io::Result<Message> {
        self.ask_each(name, kind, ROUNDS).await
    }

    /// The query is made anew, so that nothing a guest wrote leaves but the name and the type.
    async fn ask_each(&self, name: &Name, kind: RecordType, rounds: usize) -> io::Result<Message> {
        let id = u16::from_ne_bytes(aenv_types::random_bytes());
        let mut query = Message::new(id, MessageType::Query, OpCode::Query);
        query.metadata.recursion_desired = true;
        query.add_query(Query::query(name.to_lowercase(), kind)).set_edns(edns());

        let mut outcome = Err(io::ErrorKind::TimedOut.into());
        let first = self.preferred.load(Ordering::Relaxed);
        let servers = self.resolvers.servers.iter().enumerate().cycle().skip(first);
        for (index, server) in servers.take(rounds * self.resolvers.servers.len()) {
            let exchange = timeout(ANSWER_TIMEOUT, self.exchange(*server, &query));
            let Ok(result) = exchange.await else { continue };
            outcome = result;
            if outcome.as_ref().is_ok_and(is_final) {
                self.preferred.store(index, Ordering::Relaxed);
                break;
            }
        }
        outcome
    }

    async fn exchange(&self, server: SocketAddr, query: &Message) -> io::Result<Message> {
        let bytes = query.to_vec().map_err(io::Error::other)?;
        let answering = |bytes: &[u8]| {
            Message::from_vec(bytes).ok().filter(|answer| {
                answer.metadata.message_type == MessageType::Response
                    && answer.metadata.id == query.metadata.id
                    && answer.queries == query.queries
            })
        };

        let (any, new_stream): (IpAddr, fn() -> io::Result<TcpSocket>) = match server {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), TcpSocket::new_v4),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), TcpSocket::new_v6),
        };
        let socket = self.host.enter(|| std::net::UdpSocket::bind((any, 0)))?;
        socket.set_nonblocking(true)?;
        socket.connect(server)?;
        let socket = UdpSocket::from_std(socket)?;
        socket.send(&bytes).await?;
        let mut datagram = vec![0; 4096];
        loop {
            let length = socket.recv(&mut datagram).await?;
            match answering(&datagram[..length]) {
                Some(answer) if answer.metadata.truncation => break,
                Some(answer) => return Ok(answer),
                None => {}
            }
        }

        let mut stream = self.host.enter(new_stream)?.connect(server).await?;
        write_framed(&mut stream, &bytes).await?;
        answering(&read_framed(&mut stream).await?)
            .ok_or_else(|| io::Error::other(format!("{server} answered another question")))
    }
}

/// Whether the answer settles the query: it has the records, or says that there is no such name.
pub fn is_final(answer: &Message) -> bool {
    matches!(answer.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain)
}

fn system_resolvers() -> io::Result<Vec<SocketAddr>> {
    match std::fs::read("/etc/resolv.conf") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(name_servers("")),
        text => Ok(name_servers(&String::from_utf8_lossy(&text?))),
    }
}

/// With none listed, the C library asks the local machine, and so does this.
fn name_servers(text: &str) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let mut words = line.split([' ', '\t', '#', ';']).filter(|word| !word.is_empty());
        words.next().filter(|word| *word == "nameserver" && line.starts_with(word))?;
        Some(SocketAddr::new(words.next()?.parse().ok()?, PORT))
    };
    let servers: Vec<_> = text.lines().filter_map(server).collect();
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, PORT).into()] } else { servers }
}

#[cfg(test)]
mod tests {
    use super::name_servers;

    #[test]
    fn name_servers_are_read_in_order_past_comments_and_nonsense() {
        let text = "#nameserver 192.0.2.9\nsearch a\nnameserver 192.0.2.1 # b\nnameserver x\n\
                    nameserver\t2001:db8::1\nnameserver\n";
        let found: Vec<_> = name_servers(text).iter().map(ToString::to_string).collect();
        assert_eq!(found, ["192.0.2.1:53", "[2001:db8::1]:53"]);
        assert_eq!(name_servers("")[0].to_string(), "127.0.0.1:53");
    }
}
