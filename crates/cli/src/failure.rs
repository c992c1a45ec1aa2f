//! How an error is shown: what failed and why, and then what to do.

use std::fmt;

use aenv_types::causes;

/// An error that knows what would mend it. It may be anywhere in a chain of causes.
#[derive(Debug)]
struct Hinted {
    message: String,
    hint: String,
}

impl fmt::Display for Hinted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl std::error::Error for Hinted {}

pub fn hinted(message: impl fmt::Display, hint: impl Into<String>) -> anyhow::Error {
    Hinted { message: message.to_string(), hint: hint.into() }.into()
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
