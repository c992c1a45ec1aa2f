//! Containers under `runc` and the stock `runsc`, on a plain directory that has a template's files.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use aenv_cli::failure::hinted;
use aenv_types::{Defaults, random_hex};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::rig::Rig;

/// A program and its options.
pub type Engine = &'static [&'static str];
pub const RUNC: Engine = &["runc"];
/// But for these, it has its defaults, among them an overlay whose changes are in its checkpoints.
pub const RUNSC: Engine = &["runsc", "--network=none", "--ignore-cgroups"];

/// A template's files and the description of a container on them. Dropping it deletes both.
pub struct Bundle(TempDir);

/// A running container. Dropping it ends the container.
pub struct Container<'a> {
    bundle: &'a Bundle,
    engine: Engine,
    name: String,
}

impl Bundle {
    pub async fn unpack(rig: &Rig) -> Result<Self> {
        let this = Self(TempDir::with_prefix_in("bench-", rig.server.data_dir.run())?);
        let dir = this.0.path();
        this.call(RUNC, &["spec"]).await?;
        // A guest's kernel wrote this filesystem, so the host's kernel must not mount it.
        fs::create_dir(dir.join("rootfs"))?;
        std::os::unix::fs::symlink(rig.baseline.disk(), dir.join("disk"))?;
        this.call(&["debugfs"], &["-c", "-R", "rdump / rootfs", "disk"]).await?;

        let mut config: Value = serde_json::from_slice(&fs::read(dir.join("config.json"))?)?;
        let Defaults { env, workdir, .. } = &rig.manifest.defaults;
        let process = &mut config["process"];
        let mut variables: Vec<Value> = serde_json::from_value(process["env"].take())?;
        variables.extend(env.iter().map(|(name, value)| json!(format!("{name}={value}"))));
        process["env"] = variables.into();
        process["cwd"] = json!(workdir.as_deref().unwrap_or("/"));
        process["terminal"] = false.into();
        // `runc spec` leaves out the capability with which root reads and writes others' files.
        for set in ["bounding", "effective", "permitted"] {
            process["capabilities"][set] = json!(["CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_KILL"]);
        }
        process["capabilities"]["ambient"] = json!([]);
        config["root"] = json!({"path": dir.join("rootfs"), "readonly": false});
        for (name, words) in [
            (".", json!(["sleep", "infinity"])),
            ("once", json!(["/bin/bash", "-l", "-c", crate::measure::COMMAND])),
        ] {
            config["process"]["args"] = words;
            fs::create_dir_all(dir.join(name))?;
            fs::write(dir.join(name).join("config.json"), config.to_string())?;
        }
        Ok(this)
    }

    /// Runs the first command in a new container, which then ends.
    pub async fn run_once(&self) -> Result<()> {
        let name = format!("aenv-bench-{}", random_hex::<4>());
        self.call(RUNC, &["run", "--bundle=once", &name]).await.map(drop)
    }

    pub async fn start(&self, engine: Engine) -> Result<Container<'_>> {
        let container = self.container(engine);
        container.launch(&["run", "--detach"]).await.map(|()| container)
    }

    /// Starts a container under `runsc` from what [`Container::checkpoint`] has saved.
    pub async fn restore(&self, checkpoint: &Path) -> Result<Container<'_>> {
        let (container, from) =
            (self.container(RUNSC), format!("--image-path={}", checkpoint.display()));
        container.launch(&["create"]).await?;
        container.launch(&["restore", "--detach", &from]).await.map(|()| container)
    }

    fn container(&self, engine: Engine) -> Container<'_> {
        Container { bundle: self, engine, name: format!("aenv-bench-{}", random_hex::<4>()) }
    }

    fn command(&self, engine: Engine, arguments: &[&str]) -> Command {
        let mut command = Command::new(engine[0]);
        command.args(&engine[1..]).args(arguments);
        command.current_dir(&self.0).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    async fn call(&self, engine: Engine, arguments: &[&str]) -> Result<Vec<u8>> {
        let output = self.command(engine, arguments).output().await.map_err(|error| {
            hinted(format!("cannot run {}: {error}", engine[0]), "install runc and e2fsprogs")
        })?;
        let said = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let (succeeded, arguments) = (output.status.success(), arguments.join(" "));
        ensure!(succeeded, "`{} {arguments}` failed: {}", engine[0], said.concat());
        Ok(output.stdout)
    }
}

impl Container<'_> {
    /// The container keeps the streams that it starts with, so a pipe would never end.
    async fn launch(&self, arguments: &[&str]) -> Result<()> {
        let (mut launch, log) =
            (self.bundle.command(self.engine, arguments), self.bundle.0.path().join("log"));
        launch.arg(&self.name).stdout(Stdio::null()).stderr(fs::File::create(&log)?);
        ensure!(
            launch.status().await?.success(),
            "{} failed: {}",
            self.engine[0],
            fs::read_to_string(log)?.trim()
        );
        Ok(())
    }

    /// Runs `script` as root in a login shell, and returns its output. It fails if the script does.
    pub async fn run(&self, script: &str) -> Result<Vec<u8>> {
        self.bundle.call(self.engine, &["exec", &self.name, "/bin/bash", "-l", "-c", script]).await
    }

    /// Has `runsc` save it, uncompressed, and leaves it running.
    pub async fn checkpoint(&self) -> Result<TempDir> {
        let saved = TempDir::new_in(&self.bundle.0)?;
        let to = format!("--image-path={}", saved.path().display());
        self.bundle
            .call(RUNSC, &["checkpoint", "--leave-running", "--compression=none", &to, &self.name])
            .await?;
        Ok(saved)
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        // It fails only if the container never started.
        let _ = self
            .bundle
            .command(self.engine, &["delete", "--force", &self.name])
            .as_std_mut()
            .output();
    }
}
