//! A container under `runc`, on a plain directory that has a template's files.

use std::fs;
use std::process::Stdio;

use aenv_cli::failure::hinted;
use aenv_types::{Defaults, random_hex};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::rig::Rig;

/// A running container. Dropping it ends the container and deletes its files.
pub struct Container {
    name: String,
    bundle: TempDir,
}

impl Container {
    pub async fn start(rig: &Rig) -> Result<Self> {
        let bundle = TempDir::with_prefix_in("bench-", rig.server.data_dir.run())?;
        let container = Self { name: format!("aenv-bench-{}", random_hex::<4>()), bundle };
        let dir = container.bundle.path();
        container.call("runc", &["spec"]).await?;
        // A guest's kernel wrote this filesystem, so the host's kernel must not mount it.
        fs::create_dir(dir.join("rootfs"))?;
        std::os::unix::fs::symlink(rig.baseline.disk(), dir.join("disk"))?;
        container.call("debugfs", &["-c", "-R", "rdump / rootfs", "disk"]).await?;

        let mut config: Value = serde_json::from_slice(&fs::read(dir.join("config.json"))?)?;
        let Defaults { env, workdir, .. } = &rig.manifest.defaults;
        let process = &mut config["process"];
        let mut variables: Vec<Value> = serde_json::from_value(process["env"].take())?;
        variables.extend(env.iter().map(|(name, value)| json!(format!("{name}={value}"))));
        process["env"] = variables.into();
        process["cwd"] = json!(workdir.as_deref().unwrap_or("/"));
        process["args"] = json!(["sleep", "infinity"]);
        process["terminal"] = false.into();
        // `runc spec` leaves out the capability with which root reads and writes others' files.
        for set in ["bounding", "effective", "permitted"] {
            process["capabilities"][set] = json!(["CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_KILL"]);
        }
        process["capabilities"]["ambient"] = json!([]);
        config["root"]["readonly"] = false.into();
        fs::write(dir.join("config.json"), config.to_string())?;

        // The container keeps the streams that it starts with, so a pipe would never end.
        let (mut run, log) = (container.command("runc"), dir.join("log"));
        run.args(["run", "--detach", &container.name]);
        let status = run.stdout(Stdio::null()).stderr(fs::File::create(&log)?).status().await?;
        ensure!(status.success(), "runc failed: {}", fs::read_to_string(log)?.trim());
        Ok(container)
    }

    /// Runs `script` as root in a login shell, and returns its output. It fails if the script does.
    pub async fn run(&self, script: &str) -> Result<Vec<u8>> {
        self.call("runc", &["exec", &self.name, "/bin/bash", "-l", "-c", script]).await
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.bundle).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    async fn call(&self, program: &str, arguments: &[&str]) -> Result<Vec<u8>> {
        let output = self.command(program).args(arguments).output().await.map_err(|error| {
            hinted(format!("cannot run {program}: {error}"), "install runc and e2fsprogs")
        })?;
        let said = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let (succeeded, arguments) = (output.status.success(), arguments.join(" "));
        ensure!(succeeded, "`{program} {arguments}` failed: {}", said.concat());
        Ok(output.stdout)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // It fails only if the container never started.
        let _ = std::process::Command::new("runc").args(["delete", "--force", &self.name]).output();
    }
}
