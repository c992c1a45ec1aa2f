//! How an error is shown: what failed and why, and then what to do.

use std::fmt;

use aenv_types::causes;

/// An error that knows what would mend it. It may be anywhere in a chain of causes.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Hinted {
    message: String,
    hint: String,
}

/// Makes an error that [`report`] follows with a `hint:` line.
pub fn hinted(message: impl fmt::Display, hint: impl Into<String>) -> anyhow::Error {
    Hinted { message: message.to_string(), hint: hint.into() }.into()
}

/// Makes an error of `message`, with a hint if there is one.
pub fn maybe_hinted(message: String, hint: Option<String>) -> anyhow::Error {
    match hint {
        Some(hint) => hinted(message, hint),
        None => anyhow::anyhow!(message),
    }
}

pub fn hint(error: &anyhow::Error) -> Option<&str> {
    error.chain().find_map(|cause| Some(cause.downcast_ref::<Hinted>()?.hint.as_str()))
}

pub fn report(error: &anyhow::Error) {
    eprintln!("error: {}", causes(error.as_ref()));
    if let Some(hint) = hint(error) {
        eprintln!("  hint: {hint}");
    }
}
