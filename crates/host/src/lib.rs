//! What a machine needs before it can run sandboxes.
