//! An `aenv serve` of the test's own.

mod leftovers;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirEntry, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use aenv_client::{Client, Error, Sandbox};
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) use self::leftovers::Leftovers;
pub use self::leftovers::{kill, runs};
use crate::storage::{point_at_minio, scratch};
use crate::{Image, Seed, binary, eventually, isolate};

/// A test's server, and a [`Client`] of it. Dropping it stops it and deletes its directory.
#[derive(Debug)]
pub struct Server {
    dir: PathBuf,
    flags: Vec<String>,
    process: Option<Child>,
    client: Client,
    seed: Seed,
    _owned: Option<TempDir>,
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Server {
    /// Starts a server that has the template `tiny`.
    pub async fn start() -> Self {
        Self::with(Seed::Tiny, &[]).await
    }

    /// Starts a server that has the templates of `seed`. `flags` are for `aenv serve`.
    pub async fn with(seed: Seed, flags: &[&str]) -> Self {
        // Beside the seeds, so that their blobs can be linked.
        let dir = scratch("server-");
        let mut server = Self::in_dir(dir.path(), seed, flags).await;
        server._owned = Some(dir);
        server
    }

    /// Starts a server in an empty directory that the test looks after.
    pub async fn in_dir(dir: &Path, seed: Seed, flags: &[&str]) -> Self {
        seed.copy_to(dir).await;
        Self::on(dir, seed, flags.iter().map(|&flag| flag.to_owned()).collect()).await
    }

    /// Starts a server in a data directory that the test has filled, and looks after.
    pub async fn on_existing(dir: &Path, flags: &[&str]) -> Self {
        Self::on(dir, Seed::Tiny, flags.iter().map(|&flag| flag.to_owned()).collect()).await
    }

    pub(crate) async fn on(dir: &Path, seed: Seed, flags: Vec<String>) -> Self {
        isolate();
        let (process, client) = launch(dir, &flags).await;
        Self { dir: dir.to_owned(), flags, process: Some(process), client, seed, _owned: None }
    }

    /// A sandbox of the seed's template, with time enough for any test.
    pub async fn sandbox(&self) -> Sandbox {
        self.sandbox_with(json!({})).await
    }

    /// `options` are fields of E2B's create request.
    pub async fn sandbox_with(&self, mut options: Value) -> Sandbox {
        options.as_object_mut().unwrap().entry("timeout").or_insert(json!(3600));
        self.create(if self.seed == Seed::Tiny { "tiny" } else { "base" }, options).await.unwrap()
    }

    /// A sandbox that exists, left in the state that it is in.
    pub async fn sandbox_named(&self, id: &str) -> Sandbox {
        self.client.sandbox(id).await.unwrap()
    }

    pub async fn pull_image(&self, image: &Image, name: &str) -> Result<(), Error> {
        self.pull_sized(image, name, 1, 256).await
    }

    pub async fn pull_sized(
        &self,
        image: &Image,
        name: &str,
        cpus: u32,
        memory_mib: u32,
    ) -> Result<(), Error> {
        let layout = tempfile::tempdir().unwrap();
        let request = json!({"image": image.write(layout.path()), "name": name, "cpus": cpus, "memory_mib": memory_mib});
        self.pull(&serde_json::from_value(request).unwrap(), |_| {}).await
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn key(&self) -> String {
        key(&self.dir)
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// `aenv`, set up to find this server and nothing of the user's.
    pub fn cli(&self) -> Command {
        let mut command = Command::new(binary());
        point_at_minio(&mut command);
        command.env_remove("AENV_URL").env_remove("AENV_API_KEY").env("AENV_DATA_DIR", &self.dir);
        command.env("AENV_CONFIG", "/dev/null").env("XDG_CONFIG_HOME", self.dir.join("config"));
        command.env("DOCKER_CONFIG", self.dir.join("docker"));
        command
    }

    /// Stops the server as Ctrl-C would, and fails the test unless that goes well.
    pub fn stop(&mut self) {
        let status = self.signal(Signal::INT);
        assert!(status.success(), "the server ended with {status}");
    }

    /// Kills the server, and leaves its daemons and VMMs running.
    pub fn crash(&mut self) {
        self.signal(Signal::KILL);
    }

    /// Starts the server again after a stop or a crash, at the same address.
    pub async fn restart(&mut self) {
        let (process, client) = launch(&self.dir, &self.flags).await;
        (self.process, self.client) = (Some(process), client);
    }

    pub async fn restart_with(&mut self, flags: &[&str]) {
        self.flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        self.restart().await;
    }

    fn signal(&mut self, signal: Signal) -> ExitStatus {
        let mut process = self.process.take().unwrap();
        let _ = rustix::process::kill_process(Pid::from_child(&process), signal);
        process.wait().unwrap()
    }

    pub fn blob_dir(&self) -> PathBuf {
        self.dir.join("private/store/blobs")
    }

    /// The size of each stored blob, by its name.
    pub fn blobs(&self) -> BTreeMap<String, u64> {
        let entries = fs::read_dir(self.blob_dir()).unwrap().flatten();
        let size =
            |it: DirEntry| Some((it.file_name().into_string().ok()?, it.metadata().ok()?.len()));
        entries.filter_map(size).collect()
    }

    /// The process ids of its VMMs.
    pub fn vmms(&self) -> BTreeSet<u32> {
        Leftovers { dir: &self.dir }.vmms()
    }
}

fn key(dir: &Path) -> String {
    fs::read_to_string(dir.join("api-key")).unwrap().trim().to_owned()
}

fn log(dir: &Path) -> String {
    fs::read_to_string(dir.join("log")).unwrap_or_default()
}

async fn launch(dir: &Path, flags: &[String]) -> (Child, Client) {
    let output = File::options().create(true).append(true).open(dir.join("log")).unwrap();
    let mut command = Command::new(binary());
    point_at_minio(&mut command);
    command.env("AENV_CONFIG", "/dev/null");
    let mut process =
        command.arg("serve").arg("--data-dir").arg(dir).args(flags).stderr(output).spawn().unwrap();
    let mut url = None;
    eventually("the server listens", async || {
        assert!(process.try_wait().unwrap().is_none(), "the server did not start:\n{}", log(dir));
        let text = fs::read(dir.join("server.json")).ok();
        let address: Option<Value> = text.and_then(|text| serde_json::from_slice(&text).ok());
        url = address.filter(|it| it["pid"] == process.id()).map(|it| it["url"].clone());
        url.is_some()
    })
    .await;
    (process, Client::new(url.unwrap().as_str().unwrap(), &key(dir)).unwrap())
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process.is_some() {
            self.signal(Signal::INT);
        }
        Leftovers { dir: &self.dir }.remove();
        if std::thread::panicking() {
            eprintln!("--- the server's log ---\n{}", log(&self.dir));
        }
    }
}
