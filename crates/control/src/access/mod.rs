//! Who may call, how often, and the record of it. All of it needs only the catalog, so a gateway
//! has it too.

mod audit;
mod keys;
mod rate;
mod replies;
mod teams;

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_node::Sandboxes;
use aenv_types::access::{Caller, Key, KeyHash, Need};
use aenv_types::{Kind, Refusal};

use self::audit::Audit;
use self::rate::Rates;
use crate::Result;
use crate::records::Records;
pub use aenv_catalog::AuditFilter;

pub use self::replies::Replies;

/// The operator's choices.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For teams that have no figure of their own.
    pub requests_per_second: u32,
    /// How many entries of each team the audit log keeps.
    pub audit_entries: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { requests_per_second: 10_000, audit_entries: 1_000_000 }
    }
}

/// Checks keys and request rates, manages teams, and keeps the audit log.
#[derive(Clone, Debug)]
pub struct Gate(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    catalog: Catalog,
    /// The first admin key comes from the settings, and is in the catalog only once it is revoked.
    first: Option<(KeyHash, Key)>,
    node: Option<Sandboxes>,
    limits: Limits,
    rates: Rates,
    audit: Audit,
    replies: Replies,
}

impl Gate {
    /// A team's new network policy is in force on `node` before the call that sets it returns.
    pub fn new(
        catalog: Catalog,
        first_key: Option<&str>,
        node: Option<Sandboxes>,
        limits: Limits,
    ) -> Self {
        let audit = Audit::start(catalog.clone(), limits.audit_entries);
        let first = first_key.map(keys::first);
        let (rates, replies) = (Rates::default(), Replies::new(catalog.clone()));
        Self(Arc::new(Inner { catalog, first, node, limits, rates, audit, replies }))
    }

    /// Counts a request against its team's rate. An admin's is free, so that a team that floods
    /// the server can still be stopped.
    pub fn pace(&self, caller: &Caller) -> Result<()> {
        let Inner { catalog, limits, rates, .. } = &*self.0;
        let own =
            catalog.teams.roster().settings(&caller.team).and_then(|own| own.requests_per_second);
        let rate = own.unwrap_or(limits.requests_per_second);
        if caller.may(Need::Admin) || rates.take(&caller.team, rate) {
            return Ok(());
        }
        let message =
            format!("team `{}` is over its rate of {rate} requests a second", caller.team);
        Err(Refusal::new(Kind::TooFast, message))
    }

    pub fn replies(&self) -> &Replies {
        &self.0.replies
    }

    pub fn records(&self, caller: Caller) -> Records {
        Records { caller: caller.into(), catalog: self.0.catalog.clone() }
    }

    /// Writes out the audit log, unless the catalog does not answer.
    pub async fn flush(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(5), self.0.audit.flush()).await;
    }
}

pub fn require(caller: &Caller, need: Need) -> Result<()> {
    let needed = match need {
        _ if caller.may(need) => return Ok(()),
        Need::Read | Need::Use => "a user's key",
        Need::Watch => "an admin's key, or one of the team `default`",
        Need::Admin => "an admin's key",
    };
    let (role, team) = (caller.role, &caller.team);
    let message = format!("this needs {needed}, and yours is a {role} key of team `{team}`");
    Err(Refusal::new(Kind::Forbidden, message).hint("an admin makes keys with `aenv key create`"))
}
