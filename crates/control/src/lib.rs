//! Templates, sandboxes and keys as users see them.
