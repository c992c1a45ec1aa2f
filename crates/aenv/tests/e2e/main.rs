//! The whole product, as users meet it: real servers, real guests, real SDKs.
#![allow(clippy::unwrap_used, reason = "a failure here is a failure of the test")]

mod cli;
mod lab;
mod lifecycle;
