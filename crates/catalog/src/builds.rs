//! Builds under way, their logs and their uploads.
