//! Builds the guest agent, static and optimised, for the binary to embed.
//!
//! `AENV_GUEST_AGENT` names one that is built already.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" || env::var("CARGO_CFG_TARGET_ARCH")? != "x86_64"
    {
        return Err("the server needs x86-64 Linux; --no-default-features builds the client".into());
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo sets OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=AENV_GUEST_AGENT");
    if let Ok(agent) = env::var("AENV_GUEST_AGENT") {
        println!("cargo::rerun-if-changed={agent}");
        fs::copy(&agent, out.join("aenv-guest")).map_err(|error| format!("{agent}: {error}"))?;
        return Ok(());
    }
    for input in
        ["../guest/src", "../guest/Cargo.toml", "../pacing/src", "../types/src", "../../Cargo.lock"]
    {
        println!("cargo::rerun-if-changed={input}");
    }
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
