//! Carrying a guest's connections to the [mirrors](crate::mirrors), and noting when one is down.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::causes;
use aenv_types::disturbance::Kind;
use aenv_types::history::RefusedKind;
use futures_util::future::join_all;
use reqwest::{Client, StatusCode, redirect};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::context::GuestContext;
use crate::health::{Finding, Health};
use crate::limits::serve_each;
use crate::mirrors::{Mirror, Mirrors};
use crate::proxy::{Stream, splice};

/// Where the relay listens, on the gateway's address.
pub const PORT: u16 = 3129;
const MAX_CONNECTIONS: usize = 256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a mirror is probed while a guest has a connection to it open.
const PROBE_EVERY: Duration = Duration::from_secs(5);

/// The health checks of the mirrors, keyed by the URL of the small page that each asks for.
#[derive(Debug)]
pub struct Probes(HashMap<String, (Client, Health)>);

impl Probes {
    pub fn new(mirrors: &Mirrors) -> reqwest::Result<Self> {
        let probe = |(_, url)| {
            // Only the status is read, and guests may trust an authority that this host does not.
            let client = Client::builder().tls_danger_accept_invalid_certs(true).no_proxy();
            let client = client.redirect(redirect::Policy::none()).pool_max_idle_per_host(0);
            let client = client.user_agent("aenv-probe").timeout(CONNECT_TIMEOUT).build()?;
            Ok((url, (client, Health::default())))
        };
        mirrors.probe_urls().map(probe).collect::<Result<_, _>>().map(Self)
    }

    async fn failure(&self, url: &str) -> Option<String> {
        let (client, health) = self.0.get(url)?;
        let probe = async {
            match client.get(url).send().await.map(|reply| reply.status()) {
                Ok(status @ StatusCode::SERVICE_UNAVAILABLE) => Finding::Bad(status.to_string()),
                Ok(status) if status.is_server_error() => Finding::Doubtful(status.to_string()),
                Ok(_) => Finding::Good,
                Err(error) if error.is_timeout() => Finding::Bad("it does not answer".into()),
                Err(error) => Finding::Doubtful(causes(&error.without_url())),
            }
        };
        health.failure(probe).await
    }
}

#[derive(Debug)]
pub struct Relay {
    probes: Arc<Probes>,
    context: Arc<GuestContext>,
    /// Each connection holds a clone of its mirror's `Arc` until its last probe has ended.
    in_use: Vec<Arc<Mirror>>,
}

impl Relay {
    pub fn new(probes: Arc<Probes>, context: Arc<GuestContext>) -> Arc<Self> {
        let in_use = context.mirrors.all().cloned().map(Arc::new).collect();
        Arc::new(Self { probes, context, in_use })
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let serve = |guest| {
            let (relay, mut policy) = (self.clone(), self.context.policy.clone());
            async move {
                let closed = async { drop(policy.wait_for(|it| it.hides_mirrors).await) };
                tokio::select! {
                    biased;
                    () = tokio::task::unconstrained(closed) => {}
                    _ = relay.carry(guest) => {}
                }
            }
        };
        serve_each(listener, MAX_CONNECTIONS, serve).await;
    }

    pub async fn probe_those_in_use(&self) {
        let used = self.in_use.iter().filter(|mirror| Arc::strong_count(mirror) > 1);
        join_all(used.map(|mirror| self.probe(mirror))).await;
    }

    /// Probes every mirror that is served at the address of `mirror`.
    async fn probe(&self, mirror: &Mirror) {
        let address = self.context.mirrors.address(mirror);
        for (other, url) in self.context.mirrors.probe_urls() {
            if self.context.mirrors.address(other) == address
                && let Some(why) = self.probes.failure(&url).await
            {
                self.note_failure(other, &why);
            }
        }
    }

    /// Records that `mirror` is down, and returns the message that says so.
    fn note_failure(&self, mirror: &Mirror, why: &str) -> String {
        let what = format!("{mirror}: {why}");
        self.context.note_refusal(RefusedKind::Mirror, &what);
        let text = format!("aenv cannot reach the package mirror {what}");
        self.context.note_disturbance(Kind::Mirror, text.clone());
        text
    }

    async fn carry(&self, guest: TcpStream) -> io::Result<()> {
        let mut guest = Stream::new(guest)?;
        let dialled = guest.dialled()?;
        let mirror = self.in_use.iter().find(|it| self.context.mirrors.address(it) == dialled);
        let mirror = Arc::clone(mirror.ok_or(io::ErrorKind::PermissionDenied)?);
        let error = match timeout(CONNECT_TIMEOUT, TcpStream::connect(mirror.authority())).await {
            Ok(Ok(server)) => return self.splice(guest, Stream::new(server)?, &mirror).await,
            Ok(Err(error)) => error,
            Err(late) => late.into(),
        };
        // No byte of the guest's had a part in this, so it needs no probe.
        let text = self.note_failure(&mirror, &error.to_string());
        if !mirror.tls {
            // apt shows the status line alone, and others the body.
            let head = format!("Connection: close\r\nContent-Length: {}", text.len() + 1);
            let reply = format!("HTTP/1.1 502 {text}\r\n{head}\r\n\r\n{text}\n");
            guest.write_all(reply.as_bytes()).await?;
            guest.shutdown().await?;
            // Closing with the request unread would reset the connection, reply and all.
            timeout(CONNECT_TIMEOUT, tokio::io::copy(&mut guest, &mut tokio::io::sink())).await??;
        }
        Ok(())
    }

    /// The bytes may be encrypted, so the mirror is probed at the start, meanwhile and at the end.
    async fn splice(&self, guest: Stream, server: Stream, mirror: &Mirror) -> io::Result<()> {
        let (open, mut closed) = tokio::sync::oneshot::channel::<()>();
        let carry = async {
            let _open = open;
            splice(guest, server).await
        };
        // A probe is never cut short, as it may be waiting for the same answer as the guest was.
        let watch = async {
            self.probe(mirror).await;
            while timeout(PROBE_EVERY, &mut closed).await.is_err() {
                self.probe(mirror).await;
            }
            self.probe(mirror).await;
        };
        tokio::join!(carry, watch).0
    }
}
