//! The daemon that exports layer stacks as files.
