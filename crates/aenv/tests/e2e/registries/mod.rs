//! Images that stay in their registries, and pushing and pulling many.
