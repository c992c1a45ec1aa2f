//! Putting a sandbox to sleep and waking it, neither of which its owner should notice.

use std::sync::Arc;

use aenv_types::disturbance::Kind;
use aenv_types::event::EventKind;
use aenv_types::now;
use aenv_types::sandbox::{LogLevel, Pause, Sandbox, State};

use super::Keep;
use super::task::{Result, Task};
use crate::guest::Use;

impl Task {
    /// Puts the sandbox to sleep, unless a request has come or gone since `seen`.
    pub(super) async fn sleep(&mut self, seen: Use, why: &str) -> Result<()> {
        let closed = self.period.as_ref().filter(|it| it.guest.route().activity.close(seen));
        let Some(period) = closed else { return Ok(()) };
        let activity = period.guest.route().activity.clone();
        // Until it has slept, too, a signed URL must find it.
        self.asleep.send_replace(Some(Arc::clone(&period.sandbox)));
        let pause = Pause { at: now(), memory: true, by_shutdown: false, asleep: true };
        let slept = self.pause_as(Keep::Everything, pause).await;
        self.asleep.send_replace(slept.as_ref().ok().cloned());
        activity.reopen();
        slept.map(|_| self.notes.log(LogLevel::Info, &format!("asleep, as {why}")))
    }

    /// Like [`Self::sleep`], but records a disturbance, as the sandbox has not asked to sleep.
    pub(super) async fn force_sleep(&mut self, seen: Use, why: &str) -> Result<()> {
        let had_guest = self.period.is_some();
        self.sleep(seen, why).await?;
        if had_guest && self.period.is_none() {
            self.host.watch.note(&self.id, Kind::Sleep, &format!("it was put to sleep, as {why}"));
        }
        Ok(())
    }

    /// Resumes a sandbox that is asleep, with the deadline that it had.
    pub(super) async fn end_sleep(&mut self) -> Result<()> {
        let sandbox = Sandbox::clone(&*self.sandbox().await?);
        self.resume(sandbox, false, None).await.map(drop)
    }

    /// Makes a sandbox that is asleep a paused one: for good, or until the server is back.
    pub(super) async fn stay_paused(&mut self, by_shutdown: bool) -> Result<()> {
        let pause = Pause { at: now(), memory: true, by_shutdown, asleep: by_shutdown };
        let sandbox = self.change(|sandbox| sandbox.state = State::Paused(pause)).await?;
        self.announce(EventKind::Paused, &sandbox).await;
        Ok(())
    }
}
