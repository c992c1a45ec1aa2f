//! One machine's sandboxes and builds.
