//! What `--chmod` does to a file's mode.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

const ALL: u32 = 0o7777;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("`{0}` is not a mode such as 755 or u+x,go=r")]
pub struct InvalidMode(String);

/// The default changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModeChange {
    clear: u32,
    set: u32,
    /// The bits that `X` sets, on directories and on files that are executable already.
    set_if_executable: u32,
}

impl ModeChange {
    pub fn to(mode: u32) -> Self {
        Self { clear: ALL, set: mode & ALL, set_if_executable: 0 }
    }

    pub fn apply(self, mode: u32, is_directory: bool) -> u32 {
        let more = if is_directory || mode & 0o111 != 0 { self.set_if_executable } else { 0 };
        mode & ALL & !self.clear | self.set | more
    }

    fn then(mut self, clause: &str) -> Option<Self> {
        let (who, rest) = clause.split_at(clause.find(['+', '-', '='])?);
        let (action, rights) = rest.split_at(1);
        let who = bits(who, "ugoa", &[0o4700, 0o2070, 0o1007, ALL])?;
        let who = if who == 0 { ALL } else { who };
        let plain = who & bits(rights, "rwxstX", &[0o444, 0o222, 0o111, 0o6000, 0o1000, 0])?;
        let conditional = if rights.contains('X') { who & 0o111 } else { 0 };
        let clear = match action {
            "=" => who,
            "-" => plain | conditional,
            _ => 0,
        };
        self.clear |= clear;
        self.set &= !clear;
        self.set_if_executable &= !clear;
        if action != "-" {
            self.set |= plain;
            self.set_if_executable |= conditional;
        }
        Some(self)
    }
}

fn bits(text: &str, letters: &str, values: &[u32]) -> Option<u32> {
    text.chars().try_fold(0, |bits, letter| Some(bits | values[letters.find(letter)?]))
}

impl FromStr for ModeChange {
    type Err = InvalidMode;

    fn from_str(text: &str) -> Result<Self, InvalidMode> {
        let change = match u32::from_str_radix(text, 8) {
            Ok(mode) => (mode <= ALL && !text.starts_with('+')).then(|| Self::to(mode)),
            Err(_) => text.split(',').try_fold(Self::default(), Self::then),
        };
        change.ok_or_else(|| InvalidMode(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_change_as_under_chmod() {
        let after = |text: &str, mode| text.parse::<ModeChange>().unwrap().apply(mode, false);
        assert_eq!(after("4750", 0o644), 0o4750);
        assert_eq!(after("+x", 0o644), 0o755);
        assert_eq!(after("a+w,o-rw", 0o644), 0o660);
        assert_eq!([0o600, 0o700].map(|mode| after("u=rwX,go=rX", mode)), [0o644, 0o755]);
        for text in ["", "888", "17777", "u+q", "x", "+7"] {
            assert!(text.parse::<ModeChange>().is_err(), "{text}");
        }
    }
}
