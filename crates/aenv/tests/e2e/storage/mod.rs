//! The store, the cache and collection.
