//! Who owns things.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error(
    "`{0}` cannot name a team: use up to 63 lower-case letters, digits, `-` and `_`, \
     and begin with a letter or a digit"
)]
pub struct InvalidTeam(String);

/// A team's name, which never changes. It is safe in a path, a header and a metric's label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Team(String);

impl Team {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// The team of a server's first key.
impl Default for Team {
    fn default() -> Self {
        Self("default".to_owned())
    }
}

impl TryFrom<String> for Team {
    type Error = InvalidTeam;

    fn try_from(text: String) -> Result<Self, InvalidTeam> {
        let valid = text.len() <= 63
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
        if valid { Ok(Self(text)) } else { Err(InvalidTeam(text)) }
    }
}

impl FromStr for Team {
    type Err = InvalidTeam;

    fn from_str(text: &str) -> Result<Self, InvalidTeam> {
        text.to_owned().try_into()
    }
}

impl From<Team> for String {
    fn from(team: Team) -> String {
        team.0
    }
}

impl fmt::Display for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
