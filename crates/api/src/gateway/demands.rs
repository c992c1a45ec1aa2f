//! What a create needs of its node.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aenv_cluster::Demand;
use aenv_control::StartFrom;
use aenv_control::access::{Gate, require};
use aenv_types::access::Need;
use aenv_types::e2b::NewSandbox;
use aenv_types::{Machine, Team};
use axum::extract::Request;
use parking_lot::{Mutex, MutexGuard};

use crate::extract;

/// A name may have moved meanwhile, which only makes for a worse choice of node.
const DEMANDS_LAST: Duration = Duration::from_secs(2);

/// What the templates that were lately started need.
#[derive(Default)]
pub(super) struct Demands(Mutex<Known>);

/// When the entries began to be gathered, and the entries by team and template.
type Known = (Option<Instant>, HashMap<(Team, String), Demand>);

impl Demands {
    fn known(&self) -> MutexGuard<'_, Known> {
        let mut known = self.0.lock();
        if known.0.is_none_or(|since| since.elapsed() > DEMANDS_LAST) {
            *known = (Some(Instant::now()), HashMap::new());
        }
        known
    }

    /// What a create asks for. If it is not sound, its node will say so.
    pub(super) async fn of_create(
        &self,
        gate: &Gate,
        request: &mut Request,
    ) -> crate::error::Result<Demand> {
        let (head, body) = std::mem::take(request).into_parts();
        let caller = crate::auth::caller(&head)?;
        require(&caller, Need::Use)?;
        let body = extract::read(Request::from_parts(head.clone(), body)).await?;
        let new: NewSandbox = serde_json::from_slice(&body).unwrap_or_default();
        *request = Request::from_parts(head, body.into());

        let Ok(from) = StartFrom::of_create(&new) else {
            return Ok(Demand::default());
        };
        let key = (caller.team.clone(), from.template());
        let known = self.known().1.get(&key).cloned();
        let mut demand = match known {
            Some(demand) => demand,
            None => {
                let found = gate.records(caller).demand(&key.1).await?;
                self.known().1.extend(found.clone().map(|demand| (key, demand)));
                found.unwrap_or_default()
            }
        };
        if let StartFrom::Image(_) = from {
            Machine { cpus: demand.cpus, memory_mib: demand.memory_mib, .. } = Machine::default();
        }
        demand.cpus = new.cpu_count.unwrap_or(demand.cpus);
        demand.memory_mib = new.memory_mb.unwrap_or(demand.memory_mib);
        Ok(demand)
    }
}
