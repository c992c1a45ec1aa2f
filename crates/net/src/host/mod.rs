//! What a server changes in the host's own namespace, and puts back.

mod forwarding;
mod iptables;
mod table;

use std::collections::BTreeSet;
use std::io;

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use crate::bans::{Bans, host_addresses};
use crate::namespace::Namespace;
use crate::netlink::{Socket, route};
use crate::nft::{Batch, Hook};
use crate::ranges::Ranges;
use crate::slot::Slot;

/// Starts the name of each server's table.
const TABLE_PREFIX: &str = "aenv-";

/// This server's rules and slots on the host. Every method that calls the kernel blocks.
#[derive(Debug)]
pub struct Host {
    pub namespace: Namespace,
    pub bans: Bans,
    /// The public addresses that the host has gained since `bans` was made.
    pub gained: watch::Sender<Ranges>,
    /// The interface group of this server's veths: its rules match on it, and it outlives a crash.
    pub group: u32,
    table: String,
    slots: Mutex<BTreeSet<Slot>>,
    /// The slots that an earlier server left, and that are neither adopted nor removed.
    leftovers: Mutex<BTreeSet<Slot>>,
    /// The state of the rules, or `None` once they are removed.
    installed: Mutex<Option<Installed>>,
}

#[derive(Debug)]
struct Installed {
    netfilter: Socket,
    /// The generation of the rule set when it was last checked, and whether `ip_forward` was on.
    seen: Option<(Option<u32>, bool)>,
    /// While there is a guard, the interfaces that forwarded before it.
    routers: Option<Vec<String>>,
    warnings: Vec<String>,
}

impl Host {
    pub fn prepare(namespace: Namespace, instance: &str, bans: Bans) -> io::Result<Host> {
        let digest = Sha256::digest(instance);
        let netfilter = namespace.enter(Socket::netfilter)?;
        // Never 0, the default group, and within the 31 bits that `ip` prints.
        let group = u32::from_be_bytes([digest[0] & 0x7f | 0x40, digest[1], digest[2], digest[3]]);
        let interfaces = namespace.enter(|| Socket::route()?.interfaces())?;
        let ours = interfaces.iter().filter(|interface| interface.group == group);
        let leftovers: BTreeSet<_> =
            ours.filter_map(|ours| Slot::of_interface(&ours.name)).collect();
        let installed = Installed { netfilter, seen: None, routers: None, warnings: vec![] };
        let host = Host {
            namespace,
            bans,
            gained: watch::Sender::default(),
            group,
            table: format!("{TABLE_PREFIX}{instance}"),
            slots: Mutex::new(leftovers.clone()),
            leftovers: Mutex::new(leftovers),
            installed: Mutex::new(Some(installed)),
        };
        host.repair()?;
        Ok(host)
    }

    /// Installs the rules, at first and again after a reload of the host's firewall took them.
    pub fn repair(&self) -> io::Result<()> {
        let mut installed = self.installed.lock();
        let Some(Installed { netfilter, seen, routers, warnings }) = &mut *installed else {
            return Ok(());
        };
        let current =
            Some((netfilter.generation()?, self.namespace.enter(forwarding::is_general)?));
        if current == *seen {
            return Ok(());
        }
        self.namespace.enter(|| {
            let _lock = forwarding::lock_host()?;
            let chains = netfilter.base_chains(Hook::Forward)?;
            if seen.is_none() || !chains.iter().any(|chain| chain.table == self.table) {
                table::build(&self.table, self.group, &self.bans).commit(netfilter)?;
            }
            *routers = forwarding::enable(netfilter, routers.as_deref())?;
            let found = iptables::admit(netfilter, &self.table, !self.bans.open.is_empty())?;
            for warning in found.iter().filter(|warning| !warnings.contains(warning)) {
                tracing::warn!("{warning}");
            }
            (*seen, *warnings) = (current, found);
            Ok(())
        })
    }

    /// Updates `gained`, which each link follows in its own firewall.
    pub fn read_addresses(&self) -> io::Result<()> {
        let all = Ranges::of(self.namespace.enter(host_addresses)?.into_iter().map(Ipv4Net::from));
        let gained = all.without(&self.bans.banned).without(&self.bans.open);
        if *self.gained.borrow() != gained {
            self.gained.send_replace(gained);
        }
        Ok(())
    }

    pub fn restore(&self) {
        let Some(Installed { mut netfilter, .. }) = self.installed.lock().take() else { return };
        // Their guests are still running, and only these rules keep them from the host.
        if !self.leftovers.lock().is_empty() {
            return;
        }
        let restored = self.namespace.enter(|| {
            let _lock = forwarding::lock_host()?;
            let withdrawn = iptables::withdraw(&mut netfilter, &self.table);
            Batch::deleting(&self.table).commit(&mut netfilter)?;
            if !netfilter.tables()?.iter().any(|table| table.starts_with(TABLE_PREFIX)) {
                forwarding::restore(&mut netfilter)?;
            }
            withdrawn
        });
        if let Err(error) = restored {
            tracing::warn!(%error, "cannot remove the firewall table {}", self.table);
        }
    }

    /// Reserves `slot`, and returns false if this server holds it already.
    pub fn reserve(&self, slot: Slot) -> bool {
        self.slots.lock().insert(slot)
    }

    pub fn release(&self, slot: Slot) {
        self.slots.lock().remove(&slot);
    }

    /// Claims `slot` if an earlier server left it, and says whether it did. It stays reserved.
    pub fn take_leftover(&self, slot: Slot) -> bool {
        self.leftovers.lock().remove(&slot)
    }

    pub fn remove_veth(&self, slot: Slot) -> io::Result<()> {
        self.namespace.enter(|| remove(slot, self.group))
    }

    pub fn remove_leftovers(&self) -> io::Result<()> {
        let leftovers = self.leftovers.lock().clone();
        for slot in leftovers {
            self.remove_veth(slot)?;
            self.take_leftover(slot);
            self.release(slot);
        }
        Ok(())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.restore();
    }
}

/// Removes a slot's pair from this thread's namespace, with the connections tracked for it.
fn remove(slot: Slot, group: u32) -> io::Result<()> {
    let mut routing = Socket::route()?;
    let removed = routing.interface(&slot.interface()).and_then(|interface| {
        // A leftover goes with its namespace, and another server may have the name by now.
        if interface.group != group {
            return Ok(());
        }
        // In this order no new connection appears, and the slot's next holder inherits none.
        routing.execute(&[route::set_up(interface.index, false)])?;
        let forgotten = forget_flows(slot);
        routing.execute(&[route::delete(interface.index)]).and(forgotten)
    });
    match removed {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        result => result,
    }
}

fn forget_flows(slot: Slot) -> io::Result<()> {
    let mut netfilter = Socket::netfilter()?;
    let flows = netfilter.flows_from(slot.namespace_address())?;
    flows.iter().try_for_each(|flow| netfilter.forget(flow))
}
