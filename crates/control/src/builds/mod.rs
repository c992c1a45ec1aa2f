//! Building templates.
