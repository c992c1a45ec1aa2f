//! The guest kernel's command line, as far as both runtimes share it.

pub(crate) const ARGUMENTS: &str = concat!(
    "console=ttyS0 quiet panic=-1 pci=off ",
    // There is no keyboard, and probing for one takes a second.
    "i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd ",
    "cryptomgr.notests no_timer_check swiotlb=noforce ",
    // A free page may come back from a snapshot with stale contents. These two trust it not to.
    "init_on_free=0 page_poison=0 ",
    // Each of these writes to pages that the guest would not otherwise have changed.
    "init_on_alloc=0 transparent_hugepage=madvise ",
    // A host that is busy, or that stops the vCPUs, is not a guest that hangs.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
);
