//! Firecracker and QEMU behind one trait.
