//! Taking silent nodes for dead, and settling their sandboxes. Every gateway does this, and each
//! step is one that two may take at once.

use std::time::Duration;

use aenv_catalog::{CatalogError, Level};
use aenv_types::end::End;
use aenv_types::fleet::NodeState;
use aenv_types::peers::Call;
use aenv_types::sandbox::{OnFault, Sandbox, State};
use aenv_types::{Manifest, causes};

use crate::fleet::READ_EVERY;
use crate::{Demand, Fleet, Member};

const AT_A_TIME: u32 = 200;
const ATTEND_LIMIT: Duration = Duration::from_secs(5);

type Result<T> = std::result::Result<T, CatalogError>;

#[derive(Debug, PartialEq, Eq)]
pub enum Fate {
    /// The sandbox has moved or ended, or will in a moment.
    Settled,
    /// No other node can take the sandbox, for this reason.
    Waits(&'static str),
}

impl Fleet {
    pub async fn watch_forever(self) {
        let read = async {
            loop {
                if let Err(error) = self.read(Duration::ZERO).await {
                    tracing::debug!("cannot read the nodes: {}", causes(&error));
                }
                tokio::time::sleep(READ_EVERY).await;
            }
        };
        let tidy = async {
            loop {
                tokio::time::sleep(READ_EVERY).await;
                match self.tidy().await {
                    Err(error) if !error.is_unreachable() => {
                        tracing::error!("cannot tidy up after nodes: {}", causes(&error));
                    }
                    _ => {}
                }
            }
        };
        tokio::join!(read, tidy);
    }

    async fn tidy(&self) -> Result<()> {
        let (catalog, members) = (self.catalog(), self.members());
        for member in members.values() {
            // After an outage every lease looks old, so the silence must have been watched.
            let lease = Duration::from_millis(member.entry.lease_ms.cast_unsigned());
            if member.watched_silence > 2 * lease
                && catalog.nodes.declare_dead(&member.entry.id).await?
            {
                tracing::warn!(node = %member.entry.name, "its lease has run out");
            }
        }
        if members.values().all(Member::is_live) {
            return Ok(());
        }
        catalog.nodes.fence().await?;
        for id in catalog.nodes.dead_owners().await? {
            if let Some(member) = members.get(&id).filter(|member| !member.is_live()) {
                self.settle_all(member).await?;
            }
        }
        // Another gateway may have died between taking these and ending them.
        for sandbox in catalog.owners.sandboxes_of(None, None, AT_A_TIME).await? {
            let end = End::PlatformFault("its node died".into());
            let _ = catalog.sandboxes.remove(&sandbox.id, &end).await?;
        }
        catalog.nodes.forget().await
    }

    async fn settle_all(&self, from: &Member) -> Result<()> {
        let (catalog, node, mut after) = (self.catalog(), &from.entry.id, None);
        loop {
            let page = catalog.owners.sandboxes_of(Some(node), after.as_ref(), AT_A_TIME).await?;
            for sandbox in &page {
                self.settle(from, sandbox, false).await?;
            }
            let Some(last) = page.last() else {
                return catalog.owners.release_work_of(node).await;
            };
            after = Some(last.id.clone());
        }
    }

    /// Moves or ends a sandbox whose node is not live. `is_wanted` says that its owner is waiting.
    pub async fn settle(&self, from: &Member, old: &Sandbox, is_wanted: bool) -> Result<Fate> {
        let (catalog, is_paused) = (self.catalog(), matches!(old.state, State::Paused(_)));
        let stored = match catalog.snapshots.last_stored(&old.snapshot).await? {
            Some(id) => catalog.snapshots.get(&id).await?.filter(|it| it.level == Level::Stored),
            None => None,
        };
        let stored = stored.map(|snapshot| snapshot.manifest);
        if let Some(manifest) = stored.as_ref().filter(|it| is_paused && it.id == old.snapshot) {
            return self.hand_on(from, old, old, manifest).await;
        }
        let back = stored.filter(|_| {
            old.settings.on_fault == OnFault::Restore
                && old.state != State::Starting
                && old.rollbacks < OnFault::MOST_ROLLBACKS
        });
        let is_stopped = from.entry.state == NodeState::Stopped;
        // Its capture is on that node's disk, so nothing is lost if the node returns.
        let may_return = is_paused && !from.entry.given_up && (is_stopped || !old.is_asleep());
        match back {
            Some(manifest) if is_wanted || !may_return => {
                if !(is_paused || is_stopped || from.entry.fenced) {
                    return Ok(Fate::Waits("it may still be running there"));
                }
                let again = || old.returned();
                let (snapshot, machine) = (manifest.id.clone(), manifest.machine);
                let new = Sandbox { snapshot, machine, ..old.rolled_back().unwrap_or_else(again) };
                self.hand_on(from, old, &new, &manifest).await
            }
            _ if may_return => Ok(Fate::Waits("it has the only copy of the last capture")),
            _ => {
                let end = End::PlatformFault(format!("its node, {}, died", from.entry.name));
                self.end(from, old, &end).await.map(|_| Fate::Settled)
            }
        }
    }

    /// Ends a sandbox whose node is not live. False if the sandbox has changed or its node is back.
    pub async fn end(&self, from: &Member, sandbox: &Sandbox, end: &End) -> Result<bool> {
        let taken = self.catalog().owners.take(&from.entry.id, sandbox, sandbox).await?;
        if taken {
            // The nodes find the blobs that this leaves without a holder.
            let _ = self.catalog().sandboxes.remove(&sandbox.id, end).await?;
        }
        Ok(taken)
    }

    async fn hand_on(
        &self,
        from: &Member,
        old: &Sandbox,
        new: &Sandbox,
        manifest: &Manifest,
    ) -> Result<Fate> {
        // One that is paused can wait on any node, and be booted there.
        let anywhere = || new.pause().filter(|pause| !pause.by_shutdown).and_then(|_| self.any());
        let Some(to) = self.place(&Demand::of(manifest, true), 1, None).or_else(anywhere) else {
            return Ok(Fate::Waits("no other node can run it"));
        };
        let catalog = self.catalog().for_node(to.entry.id.clone());
        if catalog.owners.take(&from.entry.id, old, new).await? && new.due_at().is_some() {
            let call = Call::Attend { sandbox: new.id.clone(), wake: old.state == State::Running };
            let fleet = self.clone();
            // If this is lost, the sandbox's next request or its deadline does the same.
            tokio::spawn(async move { fleet.ask::<()>(&to, &call, ATTEND_LIMIT).await });
        }
        Ok(Fate::Settled)
    }
}
