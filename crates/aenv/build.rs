//! Builds the guest agent, static and optimised, for the binary to embed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for input in ["../guest/src", "../guest/Cargo.toml", "../types/src", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo sets OUT_DIR")?);
    // The outer cargo has its own directory locked. One beside its profiles serves them all.
    let build = out.ancestors().find(|dir| dir.ends_with("build"));
    let target_dir =
        build.and_then(|dir| dir.ancestors().nth(2)).unwrap_or(&out).join("guest-agent");

    let status = Command::new(env::var_os("CARGO").ok_or("cargo sets CARGO")?)
        .args(["build", "--package", "aenv-guest", "--profile", "guest", "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("cannot build the guest agent".into());
    }
    fs::copy(target_dir.join(TARGET).join("guest/aenv-guest"), out.join("aenv-guest"))?;
    Ok(())
}
