//! A proxy before PostgreSQL that breaks connections at their commits.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

const PORT: u16 = 5433;
/// ReadyForQuery, outside a transaction.
const IDLE: &[u8] = b"\0Z\0\0\0\x05I";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Loss {
    #[default]
    Nothing,
    /// Each commit is made, and its client does not hear of that.
    Replies,
    /// No `COMMIT` reaches the database. To its client that looks the same.
    Commits,
}

/// The proxy. It spares the connections that renew leases, or their nodes would be taken for dead.
#[derive(Clone, Debug, Default)]
pub struct LossyProxy(Arc<State>);

#[derive(Debug, Default)]
struct State {
    loss: Mutex<Loss>,
    lost: AtomicUsize,
}

impl LossyProxy {
    /// It listens on every address of the test's namespace until the test ends.
    pub fn start() -> Self {
        crate::isolate();
        let (listener, proxy) = (TcpListener::bind(("0.0.0.0", PORT)).unwrap(), Self::default());
        let accepting = proxy.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let proxy = accepting.clone();
                thread::spawn(move || proxy.relay(&client));
            }
        });
        proxy
    }

    pub fn url_at(&self, host: &str) -> String {
        format!("postgres://aenv@{host}:{PORT}/postgres")
    }

    pub fn lose(&self, loss: Loss) {
        *self.0.loss.lock().unwrap() = loss;
    }

    /// How many connections it has broken.
    pub fn lost(&self) -> usize {
        self.0.lost.load(Ordering::Relaxed)
    }

    fn relay(&self, client: &TcpStream) {
        let Ok(server) = &TcpStream::connect("127.0.0.1:5432") else { return };
        let (renews, is_read) = (AtomicBool::new(false), AtomicBool::new(false));
        let loses = |loss| {
            let is_spared = renews.load(Ordering::Relaxed) || is_read.load(Ordering::Relaxed);
            let loses = *self.0.loss.lock().unwrap() == loss && !is_spared;
            self.0.lost.fetch_add(loses.into(), Ordering::Relaxed);
            loses
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                pass(client, server, |request| {
                    renews.fetch_or(contains(request, b"SET renewals"), Ordering::Relaxed);
                    // Behind a pooler a read commits too, but it has no receipt.
                    if contains(request, b"SET LOCAL jit") {
                        is_read.store(!contains(request, b"INTO receipts"), Ordering::Relaxed);
                    }
                    request.ends_with(b"COMMIT\0") && loses(Loss::Commits)
                });
            });
            pass(server, client, |reply| tells_of_commit(reply) && loses(Loss::Replies));
        });
    }
}

/// Copies until either side ends or `is_lost` picks a message, and then closes both.
fn pass(mut from: &TcpStream, mut to: &TcpStream, is_lost: impl Fn(&[u8]) -> bool) {
    let (mut buffer, _) = (vec![0; 1 << 16], to.set_nodelay(true));
    while let Ok(length @ 1..) = from.read(&mut buffer)
        && !is_lost(&buffer[..length])
        && to.write_all(&buffer[..length]).is_ok()
    {}
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}

/// Whether the last command of a reply was a `COMMIT`, or a change outside a transaction.
fn tells_of_commit(reply: &[u8]) -> bool {
    let tag = reply.strip_suffix(IDLE).and_then(|rest| rest.rsplit(|&byte| byte < b' ').next());
    tag.is_some_and(|tag| {
        ["COMMIT", "INSERT", "UPDATE", "DELETE"].iter().any(|name| contains(tag, name.as_bytes()))
    })
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}
