//! Random identifiers. Each is checked when parsed, so it is safe in a path or a host name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Text that does not have the form of the id it was given as.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("`{text}` is not a {kind} id")]
pub struct InvalidId {
    kind: &'static str,
    text: String,
}

/// Bytes from the kernel's generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's random generator does not fail once seeded");
    bytes
}

/// `2 * N` random lower-case hexadecimal digits.
pub fn random_hex<const N: usize>() -> String {
    random_bytes::<N>().iter().map(|byte| format!("{byte:02x}")).collect()
}

const NAME_LENGTH: usize = 20;

fn name_of(bytes: &[u8]) -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    bytes[..NAME_LENGTH].iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

fn random_name() -> String {
    name_of(&random_bytes::<NAME_LENGTH>())
}

impl CheckpointId {
    /// The same for the same digest, so that a repeated request finds what it made before.
    pub fn of_digest(digest: &[u8; 32]) -> Self {
        Self(name_of(digest))
    }
}

fn is_name(text: &str) -> bool {
    text.len() == NAME_LENGTH && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
}

fn random_uuid() -> String {
    let hex = random_hex::<16>();
    format!("{}-{}-4{}-a{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

fn is_uuid(text: &str) -> bool {
    text.len() == 36
        && text.bytes().enumerate().all(|(at, byte)| match at {
            8 | 13 | 18 | 23 => byte == b'-',
            _ => matches!(byte, b'a'..=b'f' | b'0'..=b'9'),
        })
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $kind:literal, $random:ident, $valid:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(String);

        impl $name {
            pub fn random() -> Self {
                Self($random())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                if $valid(&text) { Ok(Self(text)) } else { Err(InvalidId { kind: $kind, text }) }
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                text.to_owned().try_into()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> String {
                id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id!(
    /// Names a sandbox for its whole life, across pauses.
    SandboxId, "sandbox", random_name, is_name
);
id!(
    /// Names one immutable capture.
    SnapshotId, "snapshot", random_name, is_name
);
id!(
    /// Names a state that sandboxes can return to and fork from.
    CheckpointId, "checkpoint", random_name, is_name
);
id!(
    /// Names a template, whose tags point at builds.
    TemplateId, "template", random_name, is_name
);
id!(
    /// Names a directory that outlives the sandboxes that mount it.
    VolumeId, "volume", random_name, is_name
);
id!(
    /// Names a node of a cluster, for as long as its data directory lasts.
    NodeId, "node", random_name, is_name
);
id!(
    /// Names an API key, and tells nothing of it.
    KeyId, "key", random_name, is_name
);
id!(
    /// Names one version of a template. E2B's SDKs parse it as a UUID.
    BuildId, "build", random_uuid, is_uuid
);
id!(
    /// Names an immutable file in the store: a layer or a VMM's device state.
    /// It is a UUID, not a hash, so that sealing a layer need not read it.
    BlobId, "blob", random_uuid, is_uuid
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_random_id_parses_back() {
        let sandbox = SandboxId::random();
        assert_eq!(sandbox.as_str().parse(), Ok(sandbox));
        let blob = BlobId::random();
        assert_eq!(blob.as_str().parse(), Ok(blob));
    }

    #[test]
    fn an_id_cannot_name_a_path() {
        assert!("../../../../etc/pass".parse::<SandboxId>().is_err());
        assert!(
            serde_json::from_str::<BlobId>(r#""../../..-0000-4000-a000-000000000000""#).is_err()
        );
    }
}
