//! The agent: the server through which the host runs commands and moves files.

mod connections;
mod forwards;
mod init;
mod machine;
pub(crate) mod mirrors;
mod open_files;
mod reclaim;
mod sockets;
mod systemd;
mod trust;
mod tunnel;
mod usage;
mod volumes;

use std::cell::RefCell;
use std::convert::Infallible;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::agent::gvisor::PASSWORD_BYTES;
use aenv_types::agent::{
    ACCEPT_PATH, CHANGES_PATH, COMPARE_PATH, INIT_PATH, LISTEN_PATH, READY_LINE, RECLAIM_PATH,
    SETTLE_PATH, SYNC_PATH, SYSTEMD_PATH, TUNNEL_PATH, USAGE_PATH,
};
use aenv_types::archive;
use aenv_types::commands::{COMMANDS_PATH, SESSIONS_PATH};
use aenv_types::network::GATEWAY_ADDRESS;
use hyper::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, LocalOptions};

use self::connections::{ConnectionId, Connections};
pub use self::machine::Machine;
use self::usage::Meter;
use crate::context::Context;
use crate::step::Step;
use crate::step::StepError;
use crate::wire::{Fault, Request, Response, Result};
use crate::{build, compare, console, files, gvisor, process, sudo, wire};

/// What hyper may hold for one connection, in each direction.
const CONNECTION_BUFFER: usize = 128 << 10;

#[derive(Debug)]
pub struct Settings {
    pub listener: TcpListener,
    /// The only address that gets an answer.
    pub peer: IpAddr,
    /// The file that has what a peer must send first, if its address proves nothing. Its stream is then paced.
    pub password: Option<File>,
    /// Where `etc/passwd`, `etc/group` and the certificate bundles are.
    pub root: PathBuf,
    /// Keeps the last Init for the agent that follows this one.
    pub memory: File,
    /// Without a machine the agent leaves the clock, the random generator and other sockets alone.
    pub machine: Option<Machine>,
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

struct Agent {
    password: Option<File>,
    context: RefCell<Arc<Context>>,
    memory: File,
    machine: Option<Machine>,
    meter: Meter,
    connections: Rc<Connections>,
    forwards: Rc<forwards::Forwards>,
    jobs: Rc<process::Jobs>,
    watchers: files::Watchers,
}

/// Runs as the child of PID 1, with the descriptors that it hands over.
pub fn run() -> Result<(), StepError> {
    let listener = std::io::stdin().as_fd().try_clone_to_owned().step("take the listener")?.into();
    let memory = std::io::stdout().as_fd().try_clone_to_owned().step("take the last Init")?.into();
    let (mut peer, mut password) = (GATEWAY_ADDRESS.into(), None);
    if gvisor::is_kernel() {
        (peer, password) = (
            Ipv4Addr::LOCALHOST.into(),
            Some(File::open("/proc/1/fd/0").step("open the password")?),
        );
        console::tolerate(sudo::serve());
    }
    let machine = Some(Machine::claim()?);
    let settings = Settings { listener, peer, password, root: "/".into(), memory, machine };
    serve(settings, || console::say(READY_LINE))
}

/// Serves on this thread until the listener is shut down.
pub fn serve(settings: Settings, ready: impl FnOnce()) -> Result<(), StepError> {
    let Settings { listener, peer, password, root, memory, machine } = settings;
    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
    runtime.step("start the runtime")?.block_on(async {
        // Accepted sockets inherit it.
        rustix::net::sockopt::set_tcp_nodelay(&listener, true).step("set TCP_NODELAY")?;
        let listener = listener.set_nonblocking(true).map(|()| listener);
        let listener = listener.and_then(tokio::net::TcpListener::from_std).step("listen")?;
        let agent = Rc::new(Agent {
            password,
            context: RefCell::new(Arc::new(init::recall(root, &memory))),
            memory,
            meter: Meter::new().step("open /proc/stat")?,
            connections: Rc::default(),
            forwards: Rc::default(),
            jobs: Rc::new(process::Jobs::new(machine.as_ref().and_then(Machine::log))),
            watchers: files::Watchers::default(),
            machine,
        });
        ready();
        loop {
            match listener.accept().await {
                Ok((stream, from)) if from.ip() == peer => {
                    agent.connections.spawn(|id| agent.clone().admit(stream, id));
                }
                Ok(_) => {}
                Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => return Ok(()),
                // Memory or descriptors have run out, and may come back.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    })
}

impl Agent {
    async fn admit(self: Rc<Self>, mut stream: TcpStream, id: ConnectionId) {
        let Some(password) = &self.password else { return self.serve(Box::new(stream), id).await };
        // It is read each time, because a restored guest has another.
        let (mut wanted, mut given) = ([0; PASSWORD_BYTES], [0; PASSWORD_BYTES]);
        let read = stream.read_exact(&mut given).await.and(password.read_exact_at(&mut wanted, 0));
        let difference = wanted.iter().zip(given).fold(0, |bits, (a, b)| bits | a ^ b);
        if read.is_ok() && difference == 0 && stream.write_u8(0).await.is_ok() {
            let (stream, carry) = aenv_pacing::wrap(stream, aenv_pacing::FROM_GUEST, async {});
            let _ = tokio::join!(Box::pin(carry), self.serve(Box::new(stream), id));
        }
    }

    async fn serve(self: Rc<Self>, stream: Box<dyn Stream>, id: ConnectionId) {
        let service = service_fn(|request| {
            let agent = self.clone();
            async move { Ok::<_, Infallible>(agent.route(request, id).await) }
        });
        let mut server = http1::Builder::new();
        server.auto_date_header(false).max_buf_size(CONNECTION_BUFFER);
        // A connection that breaks is the client's to report.
        let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
    }

    async fn route(&self, request: Request, id: ConnectionId) -> Response {
        let context = self.context.borrow().clone();
        let done = |()| wire::empty(StatusCode::NO_CONTENT);
        // The rarer routes are boxed, so that a request's future stays within a page or so.
        match (request.method().as_str(), request.uri().path()) {
            ("POST", INIT_PATH) => self.init(request, id).await.map(done),
            ("POST", path) if path.starts_with(process::SERVICE) => {
                Ok(process::call(&self.jobs.table, &context, request).await)
            }
            ("POST", path) if path.starts_with(files::SERVICE) => {
                Ok(Box::pin(files::call(&self.watchers, context, request)).await)
            }
            (_, path) if path.starts_with(COMMANDS_PATH) || path.starts_with(SESSIONS_PATH) => {
                Box::pin(self.jobs.serve(&context, request)).await
            }
            ("POST", SETTLE_PATH) if self.machine.is_some() => {
                wire::blocking(settle).await.map(done)
            }
            ("POST", SYSTEMD_PATH) if self.machine.is_some() => {
                Box::pin(systemd::start(request)).await.map(done)
            }
            ("GET", CHANGES_PATH) if gvisor::is_kernel() => {
                Box::pin(gvisor::changes::send(request)).await
            }
            // gVisor gives memory back as soon as it is free, and has no cache of its own.
            ("POST", RECLAIM_PATH) if gvisor::is_kernel() => Ok(done(())),
            ("POST", COMPARE_PATH) => Box::pin(compare(request)).await,
            ("GET", "/health") => Ok(done(())),
            ("GET" | "HEAD", "/files") => Box::pin(files::download(context, request)).await,
            ("POST", "/files") => Box::pin(files::upload(context, request)).await,
            ("POST", SYNC_PATH) => wire::blocking(sync).await.map(done),
            ("POST", RECLAIM_PATH) if self.machine.is_some() => {
                Box::pin(reclaim::run(request)).await.map(done)
            }
            ("GET", USAGE_PATH) => {
                let usage = self.meter.measure().step("measure the guest").map_err(Fault::from);
                usage.map(|usage| wire::json(StatusCode::OK, &usage))
            }
            ("GET", TUNNEL_PATH) => Box::pin(tunnel::open(&self.connections, request)).await,
            ("GET", LISTEN_PATH) => Box::pin(self.forwards.listen(request)).await,
            ("GET", ACCEPT_PATH) => self.forwards.accept(&self.connections, request),
            ("GET" | "HEAD", archive::PATH) => Box::pin(build::archive::read(request)).await,
            ("PUT", archive::PATH) => Box::pin(build::archive::write(context, request)).await,
            (_, path) if path.starts_with(build::PREFIX) => {
                Ok(Box::pin(build::call(context, request)).await)
            }
            (method, path) => {
                let known = [INIT_PATH, SYNC_PATH, USAGE_PATH, TUNNEL_PATH, "/health", "/files"];
                let status = match known.contains(&path) {
                    true => StatusCode::METHOD_NOT_ALLOWED,
                    false => StatusCode::NOT_FOUND,
                };
                Ok(wire::failure(status, &format!("the agent does not serve {method} {path}")))
            }
        }
        .unwrap_or_else(Fault::plain)
    }
}

async fn compare(request: Request) -> Result<Response> {
    let asked = wire::read_json(request).await?;
    Ok(wire::json(StatusCode::OK, &wire::blocking(move || compare::compare(&asked)).await?))
}

fn settle() -> Result<()> {
    // It reaches every process but PID 1 and this one, and fails only if there is none.
    let _ = kill_process_group(Pid::INIT, Signal::STOP);
    sync()
}

fn sync() -> Result<()> {
    // `sync` covers filesystems that live in files on the disk; only `syncfs` reports a failure.
    rustix::fs::sync();
    let synced = File::open("/").and_then(|root| Ok(rustix::fs::syncfs(root)?));
    Ok(synced.step("sync the disk")?)
}
