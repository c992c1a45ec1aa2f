//! Building a template: the request, and what answers it.
