//! Real servers and sandboxes for tests.
