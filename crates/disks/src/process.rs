//! Calls about the memory of a VMM's process.
