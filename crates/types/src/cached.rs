//! What a node has cached, in few enough bytes that every gateway keeps it for every node.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{BlobId, Manifest};

const WORDS: usize = 32;
const PROBES: usize = 3;

/// A Bloom filter of blobs. With [`Cached::MOST_BLOBS`] in it, it claims 3% of all others too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Cached([u64; WORDS]);

/// The bits of each of a snapshot's blobs, worked out once for many nodes.
#[derive(Clone, Debug, Default)]
pub struct Wanted(Vec<[usize; PROBES]>);

/// An id is random, so its last digits are as good as a hash.
fn bits(blob: &BlobId) -> [usize; PROBES] {
    std::array::from_fn(|probe| {
        let digits = &blob.as_str()[24 + 4 * probe..][..4];
        usize::from_str_radix(digits, 16).unwrap_or(0) % (WORDS * 64)
    })
}

impl Wanted {
    pub fn of(manifest: &Manifest) -> Self {
        Self(manifest.blobs().map(bits).collect())
    }
}

impl Cached {
    pub const MOST_BLOBS: usize = 256;

    pub fn of<'a>(blobs: impl IntoIterator<Item = &'a BlobId>) -> Self {
        let mut words = [0; WORDS];
        for bit in blobs.into_iter().take(Self::MOST_BLOBS).flat_map(bits) {
            words[bit / 64] |= 1 << (bit % 64);
        }
        Self(words)
    }

    /// How many in a hundred of the wanted blobs it has.
    pub fn share(&self, Wanted(blobs): &Wanted) -> usize {
        let is_set = |bit: &usize| self.0[bit / 64] & 1 << (bit % 64) != 0;
        100 * blobs.iter().filter(|bits| bits.iter().all(is_set)).count() / blobs.len().max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_summary_has_all_of_its_own_blobs_and_few_others() {
        let blobs = |count| Vec::from_iter((0..count).map(|_| BlobId::random()));
        let wanted = |blobs: &[BlobId]| Wanted(blobs.iter().map(bits).collect());
        let own = blobs(Cached::MOST_BLOBS);
        assert_eq!(Cached::of(&own).share(&wanted(&own)), 100);
        assert!(Cached::of(&own).share(&wanted(&blobs(5000))) < 7);
        assert_eq!(Cached::default().share(&wanted(&own)), 0);
    }
}
