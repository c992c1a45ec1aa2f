//! Why a VMM has ended, and whose doing that was.
//!
//! A guest can print anything. So what it prints can make an end its own, and never the platform's.

use std::fmt;
use std::process::ExitStatus;

use crate::console::{Console, HALTS};

const PANIC: &str = "Kernel panic - not syncing: ";
const PANICS_FOR_MEMORY: [&str; 2] = ["Out of memory", "System is deadlocked on memory"];
/// The guest's init says this before it resets a machine that cannot go on.
const FATAL: &str = "aenv: fatal: ";
const RESTART: &str = "reboot: Restarting system";
/// Firecracker has no other way to tell a process that is not its parent.
const FIRECRACKER_FAREWELL: &str = "Firecracker exiting successfully";
/// Firecracker says these and fails when its guest's vCPU cannot go on: after a triple fault, or
/// at an instruction that KVM cannot emulate. A guest can bring about either at will.
const VCPU_FAULTS: [&str; 2] =
    ["Unexpected exit reason on vcpu run: Shutdown", "Received KVM_EXIT_INTERNAL_ERROR signal"];

/// `runsc` exits with this code when it cannot run a guest. Any other is that of the guest's PID 1,
/// or of a panic of gVisor, which a guest can bring about as it can one of Linux.
const RUNSC_FAILED: i32 = 128;
const GO_PANICS: [&str; 2] = ["panic: ", "fatal error: "];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The guest's kernel panicked for want of memory.
    OutOfMemory,
    /// The guest's kernel panicked for another reason, or reset the machine without a word.
    Crashed,
    ShutDown,
    Rebooted,
    /// The host's kernel killed the VMM for memory, at its cgroup's limit or the host's.
    VmmOverLimit,
    /// The VMM was killed otherwise, or failed.
    VmmDied,
}

impl Cause {
    /// Whether the guest caused the end. If not, it is a fault of the platform.
    pub fn is_guests(self) -> bool {
        !matches!(self, Self::VmmOverLimit | Self::VmmDied)
    }
}

/// How a VMM has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub cause: Cause,
    /// One line for people, with the last of the output.
    pub detail: String,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

/// What the host has seen of an end.
#[derive(Debug, Default)]
pub(crate) struct Evidence {
    /// The exit status, which only the VMM's parent gets.
    pub status: Option<ExitStatus>,
    /// Whether the guest asked for the end, if QEMU's monitor has said.
    pub by_guest: Option<bool>,
    /// We killed it because its guest had halted.
    pub halted: bool,
    pub killed_for_memory: bool,
    /// Its control group has been at its limit of memory.
    pub was_full: bool,
    /// The process was gVisor, whose memory and whose crashes are its guest's own.
    pub is_kernel: bool,
}

impl Ending {
    pub(crate) fn of(evidence: &Evidence, console: &Console) -> Self {
        let lines = console.last_lines(usize::MAX);
        let cause = evidence.cause(&lines);
        let how = match (cause, evidence.status) {
            (Cause::VmmOverLimit, _) => "the host killed it for memory".to_owned(),
            (Cause::ShutDown, _) => "it shut down".to_owned(),
            (Cause::Rebooted, _) => "it rebooted".to_owned(),
            (_, Some(status)) => status.to_string(),
            (_, None) => "unknown status".to_owned(),
        };
        // A panic says why first, and then traces its stack.
        let is_panic = |line: &&String| {
            line.contains(PANIC) || GO_PANICS.iter().any(|it| line.starts_with(it))
        };
        let panic = lines.iter().rfind(is_panic).map(std::slice::from_ref);
        let last = panic.unwrap_or(&lines[lines.len().saturating_sub(12)..]);
        let detail = match last.join(" | ") {
            output if output.is_empty() => how,
            output => format!("{how}; last output: {output}"),
        };
        Self { cause, detail }
    }

    /// Describes an end that no server saw, so that the VMM's output and status are lost.
    pub(crate) fn unseen(for_memory: bool) -> Self {
        let cause = if for_memory { Cause::VmmOverLimit } else { Cause::VmmDied };
        Self { cause, detail: "it ended while no server was running".into() }
    }
}

impl Evidence {
    fn cause(&self, lines: &[String]) -> Cause {
        if self.halted {
            return Cause::ShutDown;
        }
        if self.killed_for_memory {
            return if self.is_kernel && self.was_full {
                Cause::OutOfMemory
            } else {
                Cause::VmmOverLimit
            };
        }
        if self.is_kernel
            && self.status.and_then(|it| it.code()).is_some_and(|it| it != RUNSC_FAILED)
        {
            return Cause::Crashed;
        }
        if self.by_guest == Some(false) || self.status.is_some_and(|it| it.code().is_none()) {
            return Cause::VmmDied;
        }
        let said = |words| lines.iter().any(|line| line.contains(words));
        let orderly = self.by_guest == Some(true)
            || (self.is_kernel && said(FATAL))
            || self.status.map_or_else(|| said(FIRECRACKER_FAREWELL), |it| it.success());
        match lines.iter().rev().find_map(|line| announced(line)) {
            Some(Cause::Rebooted) if said(FATAL) => Cause::Crashed,
            Some(cause) => cause,
            None if orderly || VCPU_FAULTS.into_iter().any(said) => Cause::Crashed,
            None => Cause::VmmDied,
        }
    }
}

fn announced(line: &str) -> Option<Cause> {
    if let Some((_, why)) = line.split_once(PANIC) {
        let for_memory = PANICS_FOR_MEMORY.iter().any(|words| why.starts_with(words));
        return Some(if for_memory { Cause::OutOfMemory } else { Cause::Crashed });
    }
    if line.contains(RESTART) {
        return Some(Cause::Rebooted);
    }
    HALTS.iter().any(|words| line.ends_with(words)).then_some(Cause::ShutDown)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn cause(evidence: &Evidence, output: &str) -> Cause {
        evidence.cause(&output.lines().map(str::to_owned).collect::<Vec<_>>())
    }

    #[test]
    fn a_guests_last_words_name_its_end_with_or_without_a_status() {
        for status in [None, Some(ExitStatus::from_raw(0))] {
            let cause = |output| cause(&Evidence { status, ..Evidence::default() }, output);
            let deadlock = "[9.1] Kernel panic - not syncing: System is deadlocked on memory\nCPU";
            assert_eq!(cause(deadlock), Cause::OutOfMemory);
            assert_eq!(cause("Out of memory\nKernel panic - not syncing: sysrq"), Cause::Crashed);
            assert_eq!(cause("[2.0] reboot: Restarting system"), Cause::Rebooted);
            assert_eq!(cause("aenv: fatal: no disk\nreboot: Restarting system"), Cause::Crashed);
            assert_eq!(cause("[2.0] reboot: Power down"), Cause::ShutDown);
        }
    }

    #[test]
    fn a_silent_end_is_the_guests_only_if_the_vmm_says_so() {
        let asked = |by_guest| cause(&Evidence { by_guest, ..Evidence::default() }, "");
        assert_eq!(asked(Some(true)), Cause::Crashed);
        assert_eq!(asked(Some(false)), Cause::VmmDied);
        assert_eq!(asked(None), Cause::VmmDied);
    }

    #[test]
    fn a_triple_fault_is_the_guests_though_firecracker_fails() {
        let failed = Evidence { status: Some(ExitStatus::from_raw(1 << 8)), ..Evidence::default() };
        let said = "[anonymous-instance:fc_vcpu 0] Unexpected exit reason on vcpu run: Shutdown";
        assert_eq!(cause(&failed, said), Cause::Crashed);
        assert_eq!(cause(&failed, "cannot open a file"), Cause::VmmDied);
    }

    #[test]
    fn a_kill_is_the_platforms_whatever_the_guest_has_printed() {
        let killed = Evidence { status: Some(ExitStatus::from_raw(9)), ..Evidence::default() };
        assert_eq!(cause(&killed, RESTART), Cause::VmmDied);
        let for_memory = Evidence { killed_for_memory: true, ..killed };
        assert_eq!(cause(&for_memory, RESTART), Cause::VmmOverLimit);
    }
}
