//! Builds the workload, static, for tests to put into guests.

use std::env;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=workload");
    let status = Command::new(env::var("RUSTC")?)
        .args(["--edition=2024", "-Dwarnings", "-O", "-Cstrip=symbols", "-Cpanic=abort"])
        .args(["-Ctarget-feature=+crt-static", "workload/main.rs", "-o"])
        .arg(format!("{}/workload", env::var("OUT_DIR")?))
        .status()?;
    status.success().then_some(()).ok_or_else(|| "cannot build the workload".into())
}
