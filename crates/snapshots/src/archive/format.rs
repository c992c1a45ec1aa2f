//! The file's framing: a magic, a version, and sections.
//!
//! A section is its length (u64), its bytes, and the SHA-256 of the whole file up to there, so none
//! can be changed, moved or dropped. Integers are little-endian.

use std::io::{self, ErrorKind};

use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::ImportError;

const MAGIC: &[u8; 8] = b"aenvsnap";
const VERSION: u32 = 1;
const CHUNK: usize = 256 << 10;

pub(super) fn file_length(sections: impl Iterator<Item = u64>) -> u64 {
    8 + 4 + sections.map(|length| 8 + length + 32).sum::<u64>()
}

pub(super) struct Writer<W> {
    out: W,
    hash: Sha256,
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    pub async fn start(out: W) -> io::Result<Self> {
        let mut writer = Self { out, hash: Sha256::new() };
        writer.write(MAGIC).await?;
        writer.write(&VERSION.to_le_bytes()).await?;
        Ok(writer)
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.out.write_all(bytes).await
    }

    /// `content` must have `length` bytes.
    pub async fn section(
        &mut self,
        length: u64,
        mut content: impl AsyncRead + Unpin,
    ) -> io::Result<()> {
        self.write(&length.to_le_bytes()).await?;
        let (mut buffer, mut left) = (vec![0; CHUNK], length);
        while left > 0 {
            let chunk = next_chunk(&mut buffer, &mut left);
            content.read_exact(chunk).await?;
            self.write(chunk).await?;
        }
        let sum = self.hash.clone().finalize();
        self.write(&sum).await
    }
}

fn next_chunk<'a>(buffer: &'a mut [u8], left: &mut u64) -> &'a mut [u8] {
    let length = buffer.len().min(usize::try_from(*left).unwrap_or(usize::MAX));
    *left -= length as u64;
    &mut buffer[..length]
}

pub(super) struct Reader<R> {
    input: R,
    hash: Sha256,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub async fn start(input: R) -> Result<Self, ImportError> {
        let mut reader = Self { input, hash: Sha256::new() };
        if reader.array().await? != *MAGIC {
            return Err(ImportError::NotASnapshot);
        }
        match u32::from_le_bytes(reader.array().await?) {
            VERSION => Ok(reader),
            other => Err(ImportError::Version(other)),
        }
    }

    async fn read(&mut self, bytes: &mut [u8]) -> Result<(), ImportError> {
        self.input.read_exact(bytes).await.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => ImportError::damaged("it is cut short"),
            _ => ImportError::Read(error),
        })?;
        self.hash.update(&*bytes);
        Ok(())
    }

    async fn array<const N: usize>(&mut self) -> Result<[u8; N], ImportError> {
        let mut bytes = [0; N];
        self.read(&mut bytes).await?;
        Ok(bytes)
    }

    /// Copies the next section to `out`, asking `may_go_on` with its length before each chunk.
    pub async fn section(
        &mut self,
        out: &mut (impl AsyncWrite + Unpin),
        may_go_on: impl Fn(u64) -> Result<(), ImportError>,
    ) -> Result<(), ImportError> {
        let length = u64::from_le_bytes(self.array().await?);
        let (mut buffer, mut left) = (vec![0; CHUNK], length);
        while left > 0 {
            may_go_on(length)?;
            let chunk = next_chunk(&mut buffer, &mut left);
            self.read(chunk).await?;
            out.write_all(chunk).await.map_err(ImportError::failed)?;
        }
        out.flush().await.map_err(ImportError::failed)?;
        let sum = self.hash.clone().finalize();
        if self.array::<32>().await?[..] != sum[..] {
            return Err(ImportError::damaged("a checksum is wrong"));
        }
        Ok(())
    }

    pub async fn small_section(&mut self, most: u64) -> Result<Vec<u8>, ImportError> {
        let mut bytes = Vec::new();
        let fits = |length| {
            (length <= most).then_some(()).ok_or_else(|| ImportError::damaged("a part is too long"))
        };
        self.section(&mut bytes, fits).await.map(|()| bytes)
    }

    pub async fn finish(mut self) -> Result<(), ImportError> {
        match self.input.read(&mut [0]).await.map_err(ImportError::Read)? {
            0 => Ok(()),
            _ => Err(ImportError::damaged("it goes on past its end")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(file: &[u8]) -> Result<[Vec<u8>; 2], ImportError> {
        let mut reader = Reader::start(file).await?;
        let sections = [reader.small_section(100).await?, reader.small_section(100).await?];
        reader.finish().await.map(|()| sections)
    }

    #[tokio::test]
    async fn every_cut_every_changed_byte_and_any_addition_is_refused() {
        let mut writer = Writer::start(Vec::new()).await.unwrap();
        writer.section(5, &b"first"[..]).await.unwrap();
        writer.section(0, &b""[..]).await.unwrap();
        let file = writer.out;
        assert_eq!(file.len() as u64, file_length([5, 0].into_iter()));
        assert_eq!(read(&file).await.unwrap(), [b"first".to_vec(), Vec::new()]);

        assert!(read(&[&file[..], &[0]].concat()).await.is_err());
        for at in 0..file.len() {
            assert!(read(&file[..at]).await.is_err(), "cut at {at}");
            let mut changed = file.clone();
            changed[at] ^= 1 << (at % 8);
            assert!(read(&changed).await.is_err(), "changed at {at}");
        }
    }
}
