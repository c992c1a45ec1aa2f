//! What the targets share.

use std::fs;
use std::path::Path;

/// Writes a target's first inputs where `cargo fuzz run` is about to look for them.
pub fn seed(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, input) in inputs.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), input).unwrap();
    }
}

/// Gives each tar header its right checksum, which a mutation would hardly ever keep.
pub fn with_tar_checksums(input: &[u8]) -> Vec<u8> {
    let mut mended = input.to_vec();
    for block in mended.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    mended
}
