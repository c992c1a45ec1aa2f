//! IP forwarding, which all servers on a host share. Everything here runs in the host's namespace.
//!
//! `ip_forward` belongs to the operator, and to programs such as Docker, which decide by it whether
//! to set up a firewall. While it is off, forwarding is turned on for each interface instead, and a
//! guard table keeps the host from routing for anyone new but sandboxes. The guard goes as soon as
//! someone turns `ip_forward` on. It is also the record, across servers and crashes, of what the
//! last server to leave must undo.

use std::io;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};

use crate::namespace::{self, Namespace};
use crate::netlink::Socket;
use crate::nft::{Batch, Hook, Rule, Side, rule};
use crate::slot::{self, Slot};

const GUARD: &str = "aenv_guard";
const CHAIN: &str = "forward";
/// The guard of a server that had turned `ip_forward` itself on, and whose sandboxes are adopted.
const EARLIER_GUARD: &str = "aenv";

/// Keeps other servers from changing the host while it lives.
#[derive(Debug)]
pub struct HostLock(Namespace);

pub fn lock_host() -> io::Result<HostLock> {
    let lock = HostLock(Namespace::current()?);
    // Any user can lock the namespace's file, so the wait has to end.
    let deadline = Instant::now() + Duration::from_secs(2);
    while flock(&lock.0, FlockOperation::NonBlockingLockExclusive).is_err()
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(lock)
}

impl Drop for HostLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that has yet to exec shares the descriptor.
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}

/// Whether `ip_forward` is on.
pub fn is_general() -> io::Result<bool> {
    Ok(namespace::setting("ipv4/ip_forward")? != "0")
}

/// Makes the host forward for sandboxes. With a guard, it returns the interfaces that forwarded
/// before. `known` is the last answer, which outlasts a flush of the rules.
pub fn enable(netfilter: &mut Socket, known: Option<&[String]>) -> io::Result<Option<Vec<String>>> {
    if has_table(netfilter, EARLIER_GUARD)? {
        namespace::set("ipv4/ip_forward", "0")?;
        Batch::deleting(EARLIER_GUARD).commit(netfilter)?;
    }
    let is_guarded = has_table(netfilter, GUARD)?;
    if is_general()? {
        if is_guarded {
            Batch::deleting(GUARD).commit(netfilter)?;
        }
        return Ok(None);
    }
    let names = interfaces()?;
    let routers = match known {
        Some(known) => known.to_vec(),
        None if is_guarded => recorded(netfilter, &names)?,
        None => {
            let forwards =
                |name: &&String| namespace::setting(&switch(name)).is_ok_and(|it| it != "0");
            names.iter().filter(|name| !is_sandbox(name)).filter(forwards).cloned().collect()
        }
    };
    if !is_guarded {
        let sandboxes =
            [Side::In, Side::Out].map(|side| rule().interface_prefix(side, slot::PREFIX));
        let others =
            routers.iter().map(|name| rule().interface(Side::In, name).comment(&mark(name)));
        let accepted = sandboxes.into_iter().chain(others).map(Rule::accept);
        let mut batch = Batch::new(GUARD);
        batch.add_table();
        batch.chain(CHAIN, Some(Hook::Forward), accepted.chain([rule().drop()]));
        batch.commit(netfilter)?;
    }
    names.iter().try_for_each(|name| set(name, "1"))?;
    Ok(Some(routers))
}

pub fn restore(netfilter: &mut Socket) -> io::Result<()> {
    if !has_table(netfilter, GUARD)? {
        return Ok(());
    }
    if !is_general()? {
        let names = interfaces()?;
        let routers = recorded(netfilter, &names)?;
        names.iter().filter(|name| !routers.contains(name)).try_for_each(|name| set(name, "0"))?;
    }
    Batch::deleting(GUARD).commit(netfilter)
}

/// The first stands for the interfaces that are still to be made.
fn interfaces() -> io::Result<Vec<String>> {
    let present = Socket::route()?.interfaces()?.into_iter().map(|interface| interface.name);
    Ok(["default".to_owned()].into_iter().chain(present).collect())
}

fn is_sandbox(interface: &str) -> bool {
    Slot::of_interface(interface).is_some()
}

fn mark(interface: &str) -> String {
    format!("forwarded before: {interface}")
}

/// Those of `interfaces` that the guard has marked.
fn recorded(netfilter: &mut Socket, interfaces: &[String]) -> io::Result<Vec<String>> {
    let rules = netfilter.rules(GUARD, CHAIN)?;
    let is_marked = |name: &&String| rules.iter().any(|rule| rule.has_comment(&mark(name)));
    Ok(interfaces.iter().filter(is_marked).cloned().collect())
}

fn has_table(netfilter: &mut Socket, name: &str) -> io::Result<bool> {
    Ok(netfilter.tables()?.iter().any(|table| table == name))
}

fn switch(interface: &str) -> String {
    format!("ipv4/conf/{interface}/forwarding")
}

fn set(interface: &str, value: &str) -> io::Result<()> {
    match namespace::set(&switch(interface), value) {
        // The interface has gone, or has no IPv4.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
