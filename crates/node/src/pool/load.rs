//! When filling a pool would take the processor from a sandbox that somebody waits for.

use std::time::Duration;

/// What has just been taken is busy with its first command.
const QUIET_AFTER_TAKE: Duration = Duration::from_millis(100);
/// With every core in use that takes longer, but a host may stay so for ever.
const QUIET_WHEN_CROWDED: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(25);

#[derive(Clone, Copy)]
pub(super) struct Load {
    pub cpus: usize,
    /// Threads that want a processor, the filler among them.
    pub runnable: usize,
    pub starting: bool,
    /// The time since any pool was last drawn on.
    pub quiet: Duration,
}

impl Load {
    /// How long a pool that has `ready` waits before it asks again, if it must.
    pub fn delay(self, ready: usize) -> Option<Duration> {
        let crowded = self.runnable > self.cpus && self.quiet < QUIET_WHEN_CROWDED && ready > 0;
        // A host with many cores may never be quiet, and has some to spare.
        (self.cpus < 8 && (self.quiet < QUIET_AFTER_TAKE || self.starting || crowded))
            .then(|| QUIET_AFTER_TAKE.saturating_sub(self.quiet).max(LOOK_EVERY))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowded_host_puts_filling_off_but_not_for_an_empty_pool_or_for_ever() {
        let crowded = Load { cpus: 2, runnable: 3, starting: false, quiet: Duration::from_secs(1) };
        assert_eq!(crowded.delay(1), Some(LOOK_EVERY));
        assert_eq!(crowded.delay(0), None);
        assert_eq!(Load { runnable: 2, ..crowded }.delay(1), None);
        assert_eq!(Load { quiet: QUIET_WHEN_CROWDED, ..crowded }.delay(1), None);
    }

    #[test]
    fn only_a_small_host_waits_for_starts_and_first_commands() {
        let taken = Load { cpus: 2, runnable: 1, starting: false, quiet: Duration::ZERO };
        assert_eq!(taken.delay(0), Some(QUIET_AFTER_TAKE));
        assert!(Load { starting: true, quiet: Duration::MAX, ..taken }.delay(0).is_some());
        assert_eq!(Load { cpus: 8, runnable: 100, starting: true, ..taken }.delay(1), None);
    }
}
