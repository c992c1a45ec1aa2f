//! Running a build's steps in guests.

/// What a node's builds share.
#[derive(Debug, Default)]
pub(crate) struct Builds {}
