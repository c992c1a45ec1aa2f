//! The keys with which a client leaves a terminal, and leaves its process running.

use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub struct DetachKeys {
    keys: Vec<u8>,
    /// How many of them were typed last, and are held back.
    held: usize,
}

impl DetachKeys {
    pub fn parse(text: Option<&str>) -> Result<Self> {
        let text = text.filter(|it| !it.is_empty()).unwrap_or("ctrl-p,ctrl-q");
        let key = |name: &str| match name.as_bytes() {
            [key] => Some(*key),
            [b'c', b't', b'r', b'l', b'-', key @ (b'a'..=b'z' | b'@' | b'['..=b'_')] => {
                Some(key & 0x1f)
            }
            b"DEL" => Some(0x7f),
            _ => None,
        };
        let keys = text.split(',').map(key).collect::<Option<_>>();
        let keys = keys.ok_or_else(|| Error::invalid(format!("Invalid detach keys ({text})")))?;
        Ok(Self { keys, held: 0 })
    }

    /// Gives what is for the terminal, and whether the client leaves.
    pub fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        let mut passed = Vec::with_capacity(typed.len());
        for &byte in typed {
            if byte != self.keys[self.held] {
                passed.extend(&self.keys[..std::mem::take(&mut self.held)]);
            }
            if byte != self.keys[self.held] {
                passed.push(byte);
            } else if self.held + 1 == self.keys.len() {
                return (passed, true);
            } else {
                self.held += 1;
            }
        }
        (passed, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_sequence_detaches_and_no_other_key_is_lost() {
        let mut usual = DetachKeys::parse(None).unwrap();
        assert_eq!(usual.filter(b"a\x10"), (b"a".to_vec(), false));
        assert_eq!(usual.filter(b"b\x11\x10\x10"), (b"\x10b\x11\x10".to_vec(), false));
        assert_eq!(usual.filter(b"\x11c"), (Vec::new(), true));
        let mut own = DetachKeys::parse(Some("ctrl-],x")).unwrap();
        assert_eq!(own.filter(b"\x10\x11\x1dx"), (b"\x10\x11".to_vec(), true));
        assert!(DetachKeys::parse(Some("ctrl-1")).is_err());
    }
}
