//! IP forwarding, which all servers on a host share. Everything here runs in the host's namespace.
//!
//! Where it was off, a guard table keeps the host from routing for anyone but sandboxes. The table
//! is also the record, across servers and crashes, that the last to leave turns forwarding off.

use std::io;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};

use crate::namespace::{self, Namespace};
use crate::netlink::Socket;
use crate::nft::{Batch, Hook, Side, rule};
use crate::slot;

const GUARD: &str = "aenv";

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

/// Returns whether the host forwards only because a server asked. `guarded` is the last answer.
pub fn enable(netfilter: &mut Socket, guarded: bool) -> io::Result<bool> {
    let off = namespace::setting("ipv4/ip_forward")? == "0";
    let present = has_guard(netfilter)?;
    if (off || guarded) && !present {
        let sandboxes = |side| rule().interface_prefix(side, slot::PREFIX).accept();
        let mut batch = Batch::new(GUARD);
        batch.add_table();
        let rules = [sandboxes(Side::In), sandboxes(Side::Out), rule().drop()];
        batch.chain("forward", Some(Hook::Forward), rules);
        batch.commit(netfilter)?;
    }
    if off {
        switch("1")?;
        tracing::info!("turned IP forwarding on, for sandboxes only");
    }
    Ok(off || guarded || present)
}

pub fn restore(netfilter: &mut Socket) -> io::Result<()> {
    if !has_guard(netfilter)? {
        return Ok(());
    }
    switch("0")?;
    Batch::deleting(GUARD).commit(netfilter)
}

fn has_guard(netfilter: &mut Socket) -> io::Result<bool> {
    Ok(netfilter.tables()?.iter().any(|table| table == GUARD))
}

fn switch(value: &str) -> io::Result<()> {
    // The kernel overwrites this setting whenever forwarding changes.
    const REDIRECTS: &str = "ipv4/conf/all/accept_redirects";
    let redirects = namespace::setting(REDIRECTS)?;
    namespace::set("ipv4/ip_forward", value)?;
    namespace::set(REDIRECTS, &redirects)
}
