//! Sizes and lengths of time as people write them.

use anyhow::{Context, Result};

fn scaled(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let (number, name) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    number.parse::<u64>().ok()?.checked_mul(unit(&name.trim_start().to_ascii_lowercase())?)
}

/// Parses a size such as `512M` or `20GiB`. Every unit is a power of 1,024.
pub fn bytes(text: &str) -> Result<u64> {
    let unit = |name: &str| {
        let letter = name.strip_suffix("ib").filter(|letter| !letter.is_empty());
        let letter = letter.or(name.strip_suffix('b')).unwrap_or(name);
        let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == letter)?;
        Some(1 << (10 * power))
    };
    scaled(text, unit).context("write a whole number of bytes, or of K, M, G or T")
}

/// Parses a length of time such as `90s` or `7d`.
pub fn seconds(text: &str) -> Result<u32> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)];
    let seconds = scaled(text, |name| Some(units.iter().find(|(known, _)| *known == name)?.1));
    let seconds =
        seconds.and_then(|seconds| u32::try_from(seconds).ok()).filter(|&seconds| seconds > 0);
    seconds.context("write a whole number above 0 and then s, m, h or d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_a_binary_unit_or_none() {
        for (text, size) in
            [("7", 7), ("7B", 7), ("2k", 2048), ("3MB", 3 << 20), ("20 GiB", 20 << 30)]
        {
            assert_eq!(bytes(text).unwrap(), size);
        }
        for text in ["", "G", "-1", "1.5G", "1X", "1iB", "99999999999T", "１"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_length_of_time_needs_its_unit() {
        assert_eq!(["90s", "2m", "7d"].map(|text| seconds(text).unwrap()), [90, 120, 604_800]);
        for text in ["", "7", "0s", "1w", "99999d"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }
}
