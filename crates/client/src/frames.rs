//! Connect's framing: a flag byte, a length, and that much JSON.

use bytes::{Buf, Bytes, BytesMut};

use crate::{Error, Result};

const HEADER_BYTES: usize = 5;
const END_FLAG: u8 = 2;
const MOST_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Message(Bytes),
    /// The stream's last, which may hold an error.
    End(Bytes),
}

pub(crate) fn encode(message: &[u8]) -> Vec<u8> {
    // The server refuses a request long before its length stops fitting.
    let length = u32::try_from(message.len()).unwrap_or(u32::MAX);
    [&[0][..], &length.to_be_bytes(), message].concat()
}

#[derive(Debug, Default)]
pub(crate) struct Decoder(BytesMut);

impl Decoder {
    pub fn push(&mut self, chunk: &[u8]) {
        self.0.extend_from_slice(chunk);
    }

    pub fn pop(&mut self) -> Result<Option<Frame>> {
        let Some(&[flags, a, b, c, d]) = self.0.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if length > MOST_BYTES {
            return Err(Error::reply(format!("a frame claims {length} bytes")));
        }
        if self.0.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        self.0.advance(HEADER_BYTES);
        let json = self.0.split_to(length).freeze();
        Ok(Some(if flags & END_FLAG == 0 { Frame::Message(json) } else { Frame::End(json) }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_frame_of_a_hostile_length_is_refused_before_it_is_read() {
        let mut decoder = Decoder::default();
        decoder.push(&[0, 0xff, 0xff, 0xff, 0xff]);
        assert!(decoder.pop().is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_chunking(
            messages in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..6),
            chunk_size in 1..30_usize,
        ) {
            let stream: Vec<u8> = messages.iter().flat_map(|message| encode(message)).collect();
            let (mut decoder, mut seen) = (Decoder::default(), Vec::new());
            for chunk in stream.chunks(chunk_size) {
                decoder.push(chunk);
                seen.extend(std::iter::from_fn(|| decoder.pop().unwrap()));
            }
            let sent: Vec<_> = messages.into_iter().map(|json| Frame::Message(json.into())).collect();
            prop_assert_eq!(seen, sent);
        }
    }
}
