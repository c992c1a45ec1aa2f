//! Building a template.
