//! Options of the form `KEY=VALUE`.

use anyhow::{Context, Result};

pub type Pair = (String, String);

pub fn pair(text: &str) -> Result<Pair> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).context("write KEY=VALUE")
}

/// A name alone takes this process's value, which keeps a secret off the command line.
pub fn variable(text: &str) -> Result<Pair> {
    if text.contains('=') {
        return pair(text);
    }
    let value = std::env::var(text).ok().context("it has no `=VALUE`, and is not set here")?;
    Ok((text.into(), value))
}
