//! Dockerfiles and `.dockerignore` files, and what they mean. It runs nothing and reads no file.
//!
//! [`Dockerfile::parse`] checks the syntax. [`Dockerfile::plan`] picks the stages that a target
//! needs. What an instruction does depends on the variables of the stage's image, so a [`Scope`]
//! turns each into an [`Action`] once that image is known.
#![forbid(unsafe_code)]

mod action;
mod expand;

mod instruction;
mod lines;
mod mount;
mod plan;
mod scope;
#[cfg(test)]
mod tests;
mod words;

pub use action::{Action, Copy, Mount, MountKind, Origin, Run, Source};
pub use expand::{ExpandError, expand_variables};

pub use lines::{decode, read_ignore_file};
pub use plan::{Dockerfile, Plan, Stage, Step};
pub use scope::{DEFAULT_PATH, Scope, Settings};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    /// Counted from 1.
    pub line: Option<usize>,
    pub problem: String,
    pub hint: Option<String>,
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn new(problem: impl ToString) -> Self {
        Self { line: None, problem: problem.to_string(), hint: None }
    }

    fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    fn at(self, line: usize) -> Self {
        Self { line: Some(line), ..self }
    }
}
