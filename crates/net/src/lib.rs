//! Namespaces, taps and egress rules for sandboxes.
