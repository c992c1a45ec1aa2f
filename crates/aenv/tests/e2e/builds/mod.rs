//! Templates from Dockerfiles and from E2B's API.
