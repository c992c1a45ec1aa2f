//! The store's routes.
