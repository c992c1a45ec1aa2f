//! OCI images and their conversion to layers.
