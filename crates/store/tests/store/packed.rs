//! The packed form.

use aenv_store::CHUNK;
use aenv_store::packed::{pack, unpack};
use aenv_types::BlobId;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::rig::{MIB, mixed, noise, seeded};

fn id() -> BlobId {
    "0a1b2c3d-0000-4000-a000-0123456789ab".parse().unwrap()
}

fn unpacked(id: &BlobId, object: &[u8]) -> Result<Vec<u8>, String> {
    let mut plain = Vec::new();
    unpack(id, object, |chunk| plain.extend_from_slice(chunk)).map(|()| plain)
}

fn length() -> impl Strategy<Value = usize> {
    prop_oneof![0..3_usize, (0..6_usize).prop_map(|chunks| chunks * CHUNK), 0..6 * CHUNK]
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_blob_unpacks_whole_and_a_damaged_one_never_to_other_bytes(
        seed: u64, length in length(), at: Index, from_end: bool, bit in 0..8_u32,
    ) {
        let plain = mixed(seed, length);
        let mut object = pack(&id(), &plain).unwrap();
        prop_assert!(unpacked(&id(), &object).unwrap() == plain);
        prop_assert!(unpacked(&BlobId::random(), &object).is_err());

        let at = object.len() - 1 - at.index(if from_end { object.len().min(70) } else { object.len() });
        prop_assert!(unpacked(&id(), &object[..at]).is_err());
        prop_assert!(unpacked(&id(), &object[at + 1..]).is_err());
        object[at] ^= 1_u8 << bit;
        // A zstd frame has bits that mean nothing.
        prop_assert!(unpacked(&id(), &object).ok().is_none_or(|bytes| bytes == plain));
    }

    #[test]
    fn a_forged_footer_is_refused(front: Vec<u8>, size: u64, shift in 0..64_u32, checksum: [u8; 4]) {
        let object = [&front[..], &(size >> shift).to_le_bytes(), &checksum, b"aenvpak1"].concat();
        prop_assert!(unpacked(&id(), &object).is_err());
    }
}

#[test]
fn zeros_take_no_data_and_noise_does_not_grow() {
    let table = 16 * 8 + 20;
    assert_eq!(pack(&id(), &vec![0; MIB]).unwrap().len(), table);
    assert_eq!(pack(&id(), &noise(1, MIB)).unwrap().len(), MIB + table);
    assert!(pack(&id(), &vec![7; MIB]).unwrap().len() < 1024);
}

#[test]
fn chunks_that_change_places_and_a_later_format_are_refused() {
    let mut object = pack(&id(), &noise(1, 2 * CHUNK)).unwrap();
    object[..2 * CHUNK].rotate_left(CHUNK);
    assert_eq!(unpacked(&id(), &object).unwrap_err(), "chunk 0 fails its checksum");
    *object.last_mut().unwrap() = b'2';
    assert!(unpacked(&id(), &object).unwrap_err().contains("format"));
}
