//! Builds from their request on, their logs, and the steps that they share.

mod attempts;
mod contexts;
mod steps;

pub use self::attempts::Attempt;
