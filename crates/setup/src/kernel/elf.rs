//! The ELF file inside a bzImage, as the kernel's x86 boot protocol describes it.

use std::io::{self, Read};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const ELF_MACHINE: usize = 18;
const X86_64: [u8; 2] = [62, 0];
const SETUP_SECTORS: usize = 0x1f1;
const HEADER_MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("it is neither a bzImage nor an ELF file")]
    Unrecognised,
    #[error("it is cut short")]
    Truncated,
    #[error("cannot decompress it")]
    Compression(#[source] io::Error),
    #[error("it is not built for x86-64")]
    Architecture,
    #[error("it does not say which Linux release it is")]
    NoRelease,
}

pub(super) struct Elf {
    pub bytes: Vec<u8>,
    pub release: String,
}

pub(super) fn extract(image: Vec<u8>) -> Result<Elf, ImageError> {
    let bytes = if image.starts_with(ELF_MAGIC) {
        image
    } else {
        decompress(payload(&image)?).map_err(ImageError::Compression)?
    };
    if bytes.get(ELF_MACHINE..ELF_MACHINE + 2) != Some(&X86_64) {
        return Err(ImageError::Architecture);
    }
    let release = release(&bytes).ok_or(ImageError::NoRelease)?;
    Ok(Elf { bytes, release })
}

fn payload(image: &[u8]) -> Result<&[u8], ImageError> {
    if image.get(HEADER_MAGIC..HEADER_MAGIC + 4) != Some(b"HdrS") {
        return Err(ImageError::Unrecognised);
    }
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let sectors = match image[SETUP_SECTORS] {
        0 => 4,
        sectors => usize::from(sectors),
    };
    word(PAYLOAD_OFFSET)
        .zip(word(PAYLOAD_LENGTH))
        .and_then(|(offset, length)| image.get((sectors + 1) * 512 + offset..)?.get(..length))
        .ok_or(ImageError::Truncated)
}

/// Reads one stream only: the kernel's build appends the plain size to it.
pub(super) fn decompress(packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut reader: Box<dyn Read> = match packed {
        [0x7f, b'E', b'L', b'F', ..] => Box::new(packed),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::new(packed)?.single_frame()),
        [0x1f, 0x8b, ..] => Box::new(flate2::read::GzDecoder::new(packed)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(packed, false)),
        _ => return Err(io::Error::other("its compression is not zstd, gzip or xz")),
    };
    let mut plain = Vec::new();
    reader.read_to_end(&mut plain)?;
    Ok(plain)
}

/// The release in the kernel's banner. It becomes part of a path, hence the narrow alphabet.
fn release(elf: &[u8]) -> Option<String> {
    const BANNER: &[u8] = b"Linux version ";
    memchr::memmem::find_iter(elf, BANNER).find_map(|at| {
        let word = elf[at + BANNER.len()..].split(|&byte| byte == b' ').next()?;
        let valid = word.first()?.is_ascii_digit()
            && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-+_~".contains(byte));
        valid.then(|| String::from_utf8_lossy(word).into_owned())
    })
}
