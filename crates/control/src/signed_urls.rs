//! Signed URLs, which give one file of a sandbox to somebody who has no token.

use base64::prelude::*;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// The query of a signed URL, as E2B's SDKs write it.
#[derive(Debug, Deserialize)]
pub struct SignedUrl {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    /// In seconds since 1970.
    pub signature_expiration: Option<i64>,
}

impl SignedUrl {
    /// Gives `None` if the query has no signature.
    pub fn parse(query: &str) -> Option<Self> {
        serde_urlencoded::from_str(query).ok()
    }

    /// Whether `token` made the signature, for a read or for a write.
    pub fn is_by(&self, token: &str, writes: bool) -> bool {
        let operation = if writes { "write" } else { "read" };
        let mut text = format!("{}:{operation}:{}:{token}", self.path, self.username);
        text.extend(self.signature_expiration.map(|at| format!(":{at}")));
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text)));
        self.signature.as_bytes().ct_eq(expected.as_bytes()).into()
    }
}
