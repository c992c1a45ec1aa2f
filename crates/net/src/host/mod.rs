//! What a server changes in the host's own namespace, and puts back.

mod forwarding;
mod iptables;
mod table;

use std::collections::BTreeSet;
use std::io;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::bans::Bans;
use crate::namespace::Namespace;
use crate::netlink::Socket;
use crate::nft::Batch;
use crate::slot::Slot;
use crate::veth;

/// Starts the name of each server's table.
const TABLE_PREFIX: &str = "aenv-";

/// Every method but those for slots blocks.
#[derive(Debug)]
pub struct Host {
    pub namespace: Namespace,
    pub bans: Bans,
    /// The interface group of this server's veths: its rules match on it, and it outlives a crash.
    pub group: u32,
    table: String,
    slots: Mutex<BTreeSet<Slot>>,
    /// Those of `slots` that an earlier server left, and that are neither adopted nor removed.
    leftovers: Mutex<BTreeSet<Slot>>,
    /// None once the rules are removed.
    installed: Mutex<Option<Installed>>,
}

#[derive(Debug)]
struct Installed {
    netfilter: Socket,
    /// Of the rule set when it was last checked.
    generation: Option<u32>,
    /// Forwarding is on for the sandboxes' sake alone.
    guarded: bool,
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
        let host = Host {
            namespace,
            bans,
            group,
            table: format!("{TABLE_PREFIX}{instance}"),
            slots: Mutex::new(leftovers.clone()),
            leftovers: Mutex::new(leftovers),
            installed: Mutex::new(Some(Installed {
                netfilter,
                generation: None,
                guarded: false,
                warnings: vec![],
            })),
        };
        host.repair()?;
        Ok(host)
    }

    /// Installs the rules, at first and again after a reload of the host's firewall took them.
    pub fn repair(&self) -> io::Result<()> {
        let mut installed = self.installed.lock();
        let Some(Installed { netfilter, generation, guarded, warnings }) = &mut *installed else {
            return Ok(());
        };
        let current = netfilter.generation()?;
        if current == *generation {
            return Ok(());
        }
        self.namespace.enter(|| {
            let _turn = forwarding::take_turn()?;
            let chains = netfilter.forward_chains()?;
            if generation.is_none() || !chains.iter().any(|chain| chain.table == self.table) {
                table::build(&self.table, self.group, &self.bans).commit(netfilter)?;
            }
            *guarded = forwarding::enable(netfilter, *guarded)?;
            let found = iptables::admit(netfilter, &self.table)?;
            for warning in found.iter().filter(|warning| !warnings.contains(warning)) {
                tracing::warn!("{warning}");
            }
            (*generation, *warnings) = (current, found);
            Ok(())
        })
    }

    pub fn restore(&self) {
        let Some(Installed { mut netfilter, .. }) = self.installed.lock().take() else { return };
        // Their guests are still running, and only these rules keep them from the host.
        if !self.leftovers.lock().is_empty() {
            return;
        }
        let restored = self.namespace.enter(|| {
            let _turn = forwarding::take_turn()?;
            let withdrawn = iptables::withdraw(&mut netfilter, &self.table);
            let mut batch = Batch::new(&self.table);
            batch.delete_table();
            batch.commit(&mut netfilter)?;
            if !netfilter.tables()?.iter().any(|table| table.starts_with(TABLE_PREFIX)) {
                forwarding::restore(&mut netfilter)?;
            }
            withdrawn
        });
        if let Err(error) = restored {
            tracing::warn!(%error, "cannot remove the firewall table {}", self.table);
        }
    }

    /// False if this server holds the slot already.
    pub fn reserve(&self, slot: Slot) -> bool {
        self.slots.lock().insert(slot)
    }

    pub fn release(&self, slot: Slot) {
        self.slots.lock().remove(&slot);
    }

    /// False unless an earlier server left the slot. It stays reserved.
    pub fn take_leftover(&self, slot: Slot) -> bool {
        self.leftovers.lock().remove(&slot)
    }

    pub fn remove_leftovers(&self) -> io::Result<()> {
        let leftovers = self.leftovers.lock().clone();
        for slot in leftovers {
            self.namespace.enter(|| veth::remove(slot, self.group))?;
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
