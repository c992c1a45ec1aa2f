//! An HTTP client for an aenv server.
