//! The guest's resolver: it passes on the questions that the policy lets out.

mod upstream;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::disturbance::Kind;
use aenv_types::history::RefusedKind;
use hickory_proto::op::{Edns, Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use upstream::{Resolvers, Upstream};

use crate::context::GuestContext;
use crate::limits::{RateLimit, serve_each};
use crate::policy::host_name;

pub const PORT: u16 = 53;
/// The largest message that no common path fragments.
const DATAGRAM: u16 = 1232;
const MAX_PENDING: usize = 64;
const MAX_CONNECTIONS: usize = 16;
const IDLE: Duration = Duration::from_secs(10);
const PROBE_AFTER: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Resolver {
    upstream: Arc<Upstream>,
    context: Arc<GuestContext>,
    rate: RateLimit,
    /// Each query that waits for the host's resolvers holds a clone, so the count tells of them.
    waiting: Arc<()>,
}

impl Resolver {
    pub fn new(upstream: Arc<Upstream>, context: Arc<GuestContext>) -> Arc<Resolver> {
        Arc::new(Resolver { upstream, context, rate: RateLimit::new(), waiting: Arc::default() })
    }

    pub async fn addresses(&self, name: &str) -> io::Result<Vec<Ipv4Addr>> {
        let name = Name::from_ascii(format!("{name}.")).map_err(io::Error::other)?;
        let answers = self.ask(&name, RecordType::A).await?.answers;
        let address = |data| if let RData::A(address) = data { Some(address.0) } else { None };
        Ok(answers.into_iter().filter_map(|record| address(record.data)).collect())
    }

    async fn ask(&self, name: &Name, kind: RecordType) -> io::Result<Message> {
        let _waiting = Arc::clone(&self.waiting);
        let mut asking = std::pin::pin!(self.upstream.ask(name, kind));
        // A probe that began only after a look-up had timed out could miss the end of an outage.
        let answer = match timeout(PROBE_AFTER, &mut asking).await {
            Ok(answer) => answer,
            Err(_) => tokio::select! {
                answer = &mut asking => answer,
                () = self.probe() => asking.await,
            },
        };
        if answer.as_ref().is_ok_and(upstream::is_final) {
            self.upstream.learn_health();
        } else {
            self.probe().await;
        }
        answer
    }

    async fn probe(&self) {
        if let Some(why) = self.upstream.failure().await {
            let detail = format!("the host's resolvers have failed: {why}");
            self.context.note_disturbance(Kind::Resolver, detail);
        }
    }

    pub async fn probe_if_waiting(&self) {
        if Arc::strong_count(&self.waiting) > 1 {
            self.probe().await;
        }
    }

    pub async fn serve(self: Arc<Self>, udp: UdpSocket, tcp: TcpListener) {
        let streams = serve_each(tcp, MAX_CONNECTIONS, |stream| self.clone().serve_stream(stream));
        tokio::join!(streams, self.serve_datagrams(Arc::new(udp)));
    }

    async fn serve_datagrams(self: &Arc<Self>, socket: Arc<UdpSocket>) {
        let mut pending = JoinSet::new();
        loop {
            // While this waits, the socket's buffer fills and the kernel drops the excess.
            self.rate.wait().await;
            if pending.len() == MAX_PENDING {
                pending.join_next().await;
            }
            let mut query = vec![0; DATAGRAM.into()];
            let Ok((length, guest)) = socket.recv_from(&mut query).await else { continue };
            while pending.try_join_next().is_some() {}
            let (resolver, socket) = (self.clone(), socket.clone());
            pending.spawn(async move {
                let room = |query: &Message| query.max_payload().min(DATAGRAM);
                if let Some(reply) = resolver.reply(&query[..length], room).await {
                    // If the reply is lost, the guest asks again.
                    let _ = socket.send_to(&reply, guest).await;
                }
            });
        }
    }

    async fn serve_stream(self: Arc<Self>, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let query = timeout(IDLE, read_framed(&mut stream)).await??;
            self.rate.wait().await;
            let Some(reply) = self.reply(&query, |_| u16::MAX).await else { return Ok(()) };
            timeout(IDLE, write_framed(&mut stream, &reply)).await??;
        }
    }

    /// Answers in at most `room` bytes. Returns `None` for bytes that are not a DNS query.
    async fn reply(&self, query: &[u8], room: impl Fn(&Message) -> u16) -> Option<Vec<u8>> {
        let query = Message::from_vec(query).ok()?;
        if query.metadata.message_type != MessageType::Query {
            return None;
        }
        let (id, operation) = (query.metadata.id, query.metadata.op_code);
        let answer = self.resolve(&query).await;
        let mut reply = answer.unwrap_or_else(|code| Message::error_msg(id, operation, code));
        reply.metadata.id = id;
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.queries = query.queries.iter().take(1).cloned().collect();
        reply.edns = query.edns.is_some().then(edns);
        let bytes = reply.to_vec().ok()?;
        let fits = bytes.len() <= room(&query).into();
        if fits { Some(bytes) } else { reply.truncate().to_vec().ok() }
    }

    async fn resolve(&self, query: &Message) -> Result<Message, ResponseCode> {
        let [question] = &query.queries[..] else { return Err(ResponseCode::FormErr) };
        // The host's resolver may trust the host with more than look-ups.
        if query.metadata.op_code != OpCode::Query
            || question.query_class != DNSClass::IN
            || matches!(question.query_type, RecordType::AXFR | RecordType::IXFR)
        {
            return Err(ResponseCode::NotImp);
        }
        // A dot inside a label is escaped here, so it cannot pass for an allowed name's.
        let name = host_name(&question.name.to_ascii()).unwrap_or_default();
        if let Some(address) = self.context.mirrors.resolve(&name)
            && !self.context.policy.borrow().hides_mirrors
        {
            let mut answer = Message::new(0, MessageType::Response, OpCode::Query);
            let record = Record::from_rdata(question.name.clone(), 0, RData::A(address.into()));
            answer.answers.extend(Some(record).filter(|_| question.query_type == RecordType::A));
            return Ok(answer);
        }
        if !self.context.policy.borrow().resolves(&name) {
            self.context.note_refusal(RefusedKind::Dns, &name);
            // musl takes a refusal for silence, and waits five seconds.
            return Err(ResponseCode::NXDomain);
        }
        self.ask(&question.name, question.query_type).await.map_err(|error| {
            tracing::debug!(%error, "no resolver answered");
            ResponseCode::ServFail
        })
    }
}

fn edns() -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(DATAGRAM);
    edns
}

async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
