//! The guest's end of reverse port forwards. Connections wait here, in the guest's memory, until the
//! host takes them, so they outlast a pause and a restart of the server.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use futures_util::stream::unfold;
use hyper::StatusCode;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::connections::Connections;
use super::tunnel::{asked_port, carry};
use crate::wire::{self, Body, Fault, Request, Response, Result};

/// The kernel's backlog has any more.
const MOST_WAITING: usize = 64;
const TICK: Duration = Duration::from_secs(1);
/// A port that nobody has watched for this many ticks is closed.
const PATIENCE: u32 = 30;

#[derive(Default)]
pub struct Forwards(RefCell<BTreeMap<u16, Rc<Port>>>);

struct Port {
    /// The forward that has asked for the port last.
    owner: RefCell<String>,
    waiting: RefCell<VecDeque<TcpStream>>,
    /// Counts all connections so far. Each watcher has a receiver.
    arrivals: watch::Sender<usize>,
}

impl Forwards {
    pub async fn listen(self: &Rc<Self>, request: Request) -> Result<Response> {
        let (number, owner) =
            (asked_port(&request)?, wire::query(&request, "owner").unwrap_or_default());
        let is_new = !self.0.borrow().contains_key(&number);
        // gVisor would let a new listener hide one that a program has on every address.
        let is_served = is_new && TcpStream::connect((Ipv4Addr::LOCALHOST, number)).await.is_ok();
        let known = self.0.borrow().get(&number).cloned();
        let is_owners = known.as_ref().is_some_and(|port| *port.owner.borrow() == owner);
        if wire::query(&request, "inherited").is_some() && !is_owners {
            return Err(Fault::not_found(format!("port {number} was not inherited")));
        }
        let port = match known {
            Some(port) => port,
            None if is_served => Err(Fault::already_exists(format!("port {number} is taken")))?,
            None => self.open(number).await?,
        };
        port.owner.replace(owner.clone());
        let watcher = (port.arrivals.subscribe(), port, owner);
        let calls = unfold(watcher, async |(mut arrivals, port, owner)| {
            loop {
                let before = *arrivals.borrow();
                let count = match timeout(TICK, arrivals.changed()).await {
                    Ok(_) => (*arrivals.borrow() - before).max(1),
                    Err(_) => port.waiting.borrow().len(),
                };
                if count > 0 && *port.owner.borrow() == owner {
                    return Some((Ok(vec![0; count].into()), (arrivals, port, owner)));
                }
            }
        });
        let mut reply = wire::typed("application/octet-stream", Body::Stream(Box::pin(calls)));
        *reply.status_mut() = if is_new { StatusCode::CREATED } else { StatusCode::OK };
        Ok(reply)
    }

    async fn open(self: &Rc<Self>, number: u16) -> Result<Rc<Port>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, number)).await;
        let taken =
            |error| Fault::already_exists(format!("cannot listen on port {number}: {error}"));
        let (owner, waiting, arrivals) = Default::default();
        let (listener, port) =
            (listener.map_err(taken)?, Rc::new(Port { owner, waiting, arrivals }));
        self.0.borrow_mut().insert(number, port.clone());
        let (forwards, own) = (self.clone(), port.clone());
        tokio::task::spawn_local(async move {
            tokio::select! {
                () = own.queue(listener) => {}
                () = own.abandoned() => {}
            }
            forwards.0.borrow_mut().remove(&number);
        });
        Ok(port)
    }

    pub fn accept(&self, connections: &Rc<Connections>, request: Request) -> Result<Response> {
        let port = self.0.borrow().get(&asked_port(&request)?).cloned();
        let waiting = port.and_then(|port| port.waiting.borrow_mut().pop_front());
        let waiting = waiting.ok_or_else(|| Fault::not_found("no connection is waiting".into()))?;
        Ok(carry(connections, request, waiting))
    }
}

impl Port {
    async fn queue(&self, listener: TcpListener) {
        loop {
            let has_room = self.waiting.borrow().len() < MOST_WAITING;
            if has_room && let Ok((stream, _)) = listener.accept().await {
                self.waiting.borrow_mut().push_back(stream);
                self.arrivals.send_modify(|count| *count += 1);
            } else {
                sleep(TICK / 50).await;
            }
        }
    }

    /// It counts ticks and not time, because the time of a pause must not count.
    async fn abandoned(&self) {
        let mut unwatched = 0;
        while unwatched < PATIENCE {
            sleep(TICK).await;
            unwatched = if self.arrivals.is_closed() { unwatched + 1 } else { 0 };
        }
    }
}
