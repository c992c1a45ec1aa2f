//! The commands that change a sandbox's record and not its state.

use std::sync::Arc;

use aenv_types::now;
use aenv_types::sandbox::{LogLevel, Outbound, Sandbox};
use chrono::TimeDelta;

use super::CommandError;
use super::task::{Result, Task};
use crate::placeholders;

impl Task {
    pub(super) async fn change(&mut self, edit: impl FnOnce(&mut Sandbox)) -> Result<Arc<Sandbox>> {
        let mut sandbox = self.sandbox().await?;
        edit(Arc::make_mut(&mut sandbox));
        self.host.catalog().sandboxes.update(&sandbox).await?;
        Ok(self.changed_to(sandbox))
    }

    /// Takes on and publishes a record that has been written to the catalog.
    pub(super) fn changed_to(&mut self, sandbox: Arc<Sandbox>) -> Arc<Sandbox> {
        if let Some(period) = &mut self.period {
            period.due = sandbox.end_at;
            period.sandbox = Arc::clone(&sandbox);
            self.publish();
        }
        self.asleep.send_replace(sandbox.is_asleep().then(|| Arc::clone(&sandbox)));
        sandbox
    }

    pub(super) async fn set_timeout(&mut self, seconds: u32) -> Result<()> {
        if self.sandbox().await?.pause().is_some() {
            return Err(CommandError::Paused);
        }
        let length = TimeDelta::seconds(seconds.into());
        self.change(|sandbox| sandbox.end_at = now() + length).await.map(drop)
    }

    pub(super) async fn set_outbound(&mut self, outbound: Outbound) -> Result<()> {
        let before = self.sandbox().await?.settings.outbound.clone();
        self.change(|sandbox| sandbox.settings.outbound = outbound).await?;
        if let Err(error) = self.enforce_outbound().await {
            // The record must say what is in force.
            self.change(|sandbox| sandbox.settings.outbound = before).await?;
            return Err(error);
        }
        self.notes.log(LogLevel::Info, "network policy replaced");
        Ok(())
    }

    /// Applies the recorded policy, with the secrets and the team's policy as they are now.
    pub(super) async fn enforce_outbound(&mut self) -> Result<()> {
        let Some(period) = &mut self.period else { return Ok(()) };
        let (team, egress) = (&period.sandbox.team, &period.sandbox.settings.outbound.egress);
        let (egress, _) = placeholders::fill(self.host.catalog(), team, egress).await?;
        Ok(period.guest.set_egress(&egress).await?)
    }
}
