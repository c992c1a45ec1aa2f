//! Pulls and conversions against real tools: umoci, skopeo, docker-registry and e2fsck.

#![expect(clippy::unwrap_used, reason = "fixtures fail as their tests do")]

mod daemon;
mod docker_login;
mod failures;
mod fixture;
mod front;
mod local;
mod mirrors;
mod names;
mod overlaybd;
mod ranges;
mod registry;
mod trees;
