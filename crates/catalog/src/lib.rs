//! The SQL record of sandboxes, templates and snapshots.
