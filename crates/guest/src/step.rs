//! The error of setting a machine up, where every step fails in the same way: a system call.

use std::fmt::Display;
use std::io;

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}")]
pub struct StepError {
    step: String,
    #[source]
    source: io::Error,
}

pub(crate) trait Step<T> {
    /// Names what was tried, in words that follow "cannot".
    fn step(self, step: impl Display) -> Result<T, StepError>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T, StepError> {
        self.map_err(|source| StepError { step: step.to_string(), source: source.into() })
    }
}
