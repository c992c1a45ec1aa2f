//! Content digests. One that has been checked is safe in a path or a URL.

use sha2::{Digest, Sha256};

/// The hexadecimal part of a well-formed SHA-256 digest.
pub fn hex_of(digest: &str) -> Option<&str> {
    digest.strip_prefix("sha256:").filter(|hex| {
        hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    })
}

pub fn finish(hash: Sha256) -> String {
    format!("sha256:{}", hex::encode(hash.finalize()))
}

pub fn of(bytes: &[u8]) -> String {
    finish(Sha256::new_with_prefix(bytes))
}
