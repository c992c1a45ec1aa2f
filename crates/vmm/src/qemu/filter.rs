//! Our seccomp filter for QEMU, beneath its own. That one bars other architectures' calls, new
//! processes and obsolete calls. This one refuses what reaches beyond the jail, and answers three
//! calls about a mapped memory file with a zero and without making them:
//!
//! - The balloon insists that QEMU open the file for writing, which would let it change the pages
//!   of every guest that maps it. The zero is its standard input, where we put the file, read-only.
//! - The balloon punches a hole in the file before it drops its private pages.
//! - Asking for huge pages gains a private file mapping nothing, and has each fault read megabytes,
//!   perhaps from far away.

use std::io;

use crate::seccomp::{Filter, SECOND_ARGUMENT, THIRD_ARGUMENT};

const REFUSED: &[libc::c_long] = &[
    // Its network namespace has a way out that the guest's policy does not watch.
    libc::SYS_socket,
    // What a ring does passes no filter.
    libc::SYS_io_uring_setup,
    // A user namespace would give it capabilities.
    libc::SYS_unshare,
    libc::SYS_setns,
    // Root removes the jail, and must meet no deep tree there.
    libc::SYS_mkdir,
    libc::SYS_mkdirat,
    // Parts of the kernel that need no privilege and that QEMU has no use for.
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_keyctl,
    libc::SYS_perf_event_open,
    libc::SYS_ptrace,
    libc::SYS_request_key,
    libc::SYS_userfaultfd,
];

/// Applies to this thread, and to the processes that it starts. `mapped` is the size of the
/// memory's file, if there is one.
#[expect(clippy::cast_possible_truncation, reason = "the filter compares halves of arguments")]
pub(super) fn install(mapped: Option<u64>) -> io::Result<()> {
    let mut filter = Filter::default();
    let (refuse, skip) =
        (libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned(), libc::SECCOMP_RET_ERRNO);
    REFUSED.iter().for_each(|&call| filter.add(call, &[], refuse));
    if let Some(bytes) = mapped {
        let punch = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE).cast_unsigned();
        let huge = [
            (SECOND_ARGUMENT, bytes as u32),
            (SECOND_ARGUMENT + 4, (bytes >> 32) as u32),
            (THIRD_ARGUMENT, libc::MADV_HUGEPAGE.cast_unsigned()),
        ];
        // Everything else that QEMU or this thread opens has more flags.
        filter.add(libc::SYS_openat, &[(THIRD_ARGUMENT, libc::O_RDWR.cast_unsigned())], skip);
        filter.add(libc::SYS_fallocate, &[(SECOND_ARGUMENT, punch)], skip);
        filter.add(libc::SYS_madvise, &huge, skip);
    }
    filter.install(0).map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{FallocateFlags, fallocate};

    #[test]
    fn a_hole_is_not_punched_a_socket_is_refused_and_other_calls_are_made() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 8192], 0).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                super::install(Some(1 << 29)).unwrap();
                let refused = std::os::unix::net::UnixDatagram::unbound().unwrap_err();
                assert_eq!(refused.raw_os_error(), Some(libc::EPERM));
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
