//! The overlaybd formats, layer stacks and the writable top.
