//! Seccomp filters that a VMM inherits from the thread that spawns it.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

const X86_64: u32 = 0xc000_003e;
/// Offsets in the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
pub(crate) const SECOND_ARGUMENT: u32 = 24;
pub(crate) const THIRD_ARGUMENT: u32 = 32;

/// A list of rules. A system call that matches none of them is allowed.
#[derive(Debug, Default)]
pub(crate) struct Filter(Vec<sock_filter>);

#[expect(clippy::cast_possible_truncation, reason = "opcodes have 16 bits")]
fn instruction(code: u32, value: u32, skip_unless_equal: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skip_unless_equal, k: value }
}

#[expect(clippy::cast_possible_truncation, reason = "calls have small numbers; filters are short")]
impl Filter {
    /// Takes `action` on `call` when each of the 32-bit `fields` has the value beside it.
    pub fn add(&mut self, call: libc::c_long, fields: &[(u32, u32)], action: u32) {
        let fields =
            [&[(ARCHITECTURE, X86_64), (NUMBER, call.cast_unsigned() as u32)], fields].concat();
        let start = self.0.len();
        self.0.push(instruction(BPF_RET | BPF_K, action, 0));
        for (&(field, value), rest) in fields.iter().rev().zip((1..).step_by(2)) {
            self.0.insert(start, instruction(BPF_JMP | BPF_JEQ | BPF_K, value, rest));
            self.0.insert(start, instruction(BPF_LD | BPF_W | BPF_ABS, field, 0));
        }
    }

    /// Applies the filter to this thread and to the processes that it starts. It returns what
    /// `seccomp(2)` does, which is a descriptor if `flags` ask for a listener.
    pub fn install(mut self, flags: libc::c_ulong) -> io::Result<libc::c_int> {
        self.0.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
        let filter = sock_fprog { len: self.0.len() as u16, filter: self.0.as_mut_ptr() };
        let (mode, flags) =
            (libc::SECCOMP_SET_MODE_FILTER, flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
        // SAFETY: the program outlives the call, which copies it.
        match unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const filter) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result as libc::c_int),
        }
    }
}
