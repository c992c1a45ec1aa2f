//! Detects compression from a file's first bytes, as Docker does: media types are often wrong.

use std::io::{self, BufRead, Read};

use crate::fetch::Extent;

/// Windows of up to 512 MiB, the most that Docker's decoder takes.
const ZSTD_WINDOW_LOG: u32 = 29;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(extent: &Extent) -> io::Result<Self> {
        let mut start = Vec::new();
        extent.clone().take(6).read_to_end(&mut start)?;
        match start[..] {
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            // The second is a frame that decoders skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', _, b'1', b'A'] => {
                Err(io::Error::other("it is compressed with xz or bzip2, not gzip or zstd"))
            }
            _ => Ok(Self::None),
        }
    }

    pub fn decode<'a>(self, packed: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::None => Box::new(packed),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
        })
    }
}
