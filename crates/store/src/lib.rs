//! Immutable blobs.
