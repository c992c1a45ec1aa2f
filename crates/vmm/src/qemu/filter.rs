//! Two of QEMU's system calls that are answered with success and not made.
//!
//! - The balloon punches a hole in the memory's file before it drops its private pages. Other
//!   guests map that file, and would lose those pages from their cache.
//! - Asking for huge pages gains a private file mapping nothing, and has each fault read megabytes,
//!   perhaps from far away.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

const X86_64: u32 = 0xc000_003e;
/// Offsets in the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const SECOND_ARGUMENT: u32 = 24;
const THIRD_ARGUMENT: u32 = 32;

#[expect(clippy::cast_possible_truncation, reason = "opcodes have 16 bits")]
fn instruction(code: u32, value: u32, skip_unless_equal: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skip_unless_equal, k: value }
}

/// Answers with success if each field has its value, and otherwise goes on.
fn rule(fields: &[(u32, u32)]) -> Vec<sock_filter> {
    let mut program = vec![instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO, 0)];
    for (&(field, value), rest) in fields.iter().rev().zip((1..).step_by(2)) {
        program.insert(0, instruction(BPF_JMP | BPF_JEQ | BPF_K, value, rest));
        program.insert(0, instruction(BPF_LD | BPF_W | BPF_ABS, field, 0));
    }
    program
}

/// Applies to this thread, and to the processes that it starts.
#[expect(clippy::cast_possible_truncation, reason = "the filter compares halves of arguments")]
pub(super) fn install(memory_bytes: u64) -> io::Result<()> {
    let punch = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE).cast_unsigned();
    let call = |number: libc::c_long| (NUMBER, number.cast_unsigned() as u32);
    let mut program = [
        rule(&[(ARCHITECTURE, X86_64), call(libc::SYS_fallocate), (SECOND_ARGUMENT, punch)]),
        rule(&[
            (ARCHITECTURE, X86_64),
            call(libc::SYS_madvise),
            (SECOND_ARGUMENT, memory_bytes as u32),
            (SECOND_ARGUMENT + 4, (memory_bytes >> 32) as u32),
            (THIRD_ARGUMENT, libc::MADV_HUGEPAGE.cast_unsigned()),
        ]),
        vec![instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0)],
    ]
    .concat();
    let filter = sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: the program outlives the call, which copies it.
    match unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const filter) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{FallocateFlags, fallocate};

    #[test]
    fn a_hole_is_not_punched_and_other_calls_are_made() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 8192], 0).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                super::install(1 << 29).unwrap();
                fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 8192)
                    .unwrap();
                fallocate(&file, FallocateFlags::empty(), 0, 16384).unwrap();
            });
        });
        let mut bytes = [0; 8192];
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!((bytes, file.metadata().unwrap().len()), ([7; 8192], 16384));
    }
}
