//! What the store holds, and how safe it is.
