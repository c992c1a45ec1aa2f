//! A real PostgreSQL, from the distribution's package.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal};
use tempfile::{NamedTempFile, TempDir};

use crate::seed::lock;
use crate::{Background, cache, eventually, isolate, output_of};

/// The user that PostgreSQL runs as, because it refuses to run as root.
const NOBODY: u32 = 65534;

/// A PostgreSQL with an empty database, which listens on every address of the test's namespace.
#[derive(Debug)]
pub struct Postgres {
    process: Option<Child>,
    settings: Vec<String>,
    _pooler: Option<Background>,
    /// Not in the cache, which its user may be unable to reach.
    dir: TempDir,
}

fn programs() -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("scripts/test installs PostgreSQL");
    let versions = versions.flatten().map(|version| version.path().join("bin"));
    versions.filter(|bin| bin.join("postgres").exists()).max().unwrap()
}

fn command(program: &str, dir: &Path) -> Command {
    let mut command = Command::new(programs().join(program));
    command.env_clear().uid(NOBODY).gid(NOBODY).current_dir(dir).args(["-D", "data"]);
    command
}

/// Copying a new database takes a tenth of the time that making one does.
fn initialise(dir: &Path) {
    let copy = |from: &Path, to: &Path| output_of(Command::new("cp").arg("-a").args([from, to]));
    let version = programs().parent().unwrap().file_name().unwrap().to_owned();
    let (kept, data) = (cache().join(format!("postgres-{}", version.display())), dir.join("data"));
    let _lock = lock(&kept);
    if kept.exists() {
        copy(&kept, &data);
        return;
    }
    let flags = ["--no-sync", "--username=aenv", "--encoding=UTF8", "--wal-segsize=1"];
    output_of(command("initdb", dir).args(flags));
    fs::write(data.join("pg_hba.conf"), "host all all all trust\n").unwrap();
    let partial = tempfile::tempdir_in(cache()).unwrap();
    copy(&data, &partial.path().join("data"));
    fs::rename(partial.path().join("data"), kept).unwrap();
}

/// It takes turns with its connections, so that a client which relies on a session soon fails.
async fn pooler(dir: &Path) -> Background {
    let settings = "[databases]\n* = host=127.0.0.1 port=5431 user=aenv\n[pgbouncer]\n\
        listen_addr = 0.0.0.0\nlisten_port = 5432\nunix_socket_dir =\nauth_type = any\n\
        pool_mode = transaction\nserver_round_robin = 1\nserver_login_retry = 0.2\nmax_client_conn = 1000\n";
    fs::write(dir.join("pooler.ini"), settings).unwrap();
    let mut command = Command::new("/usr/sbin/pgbouncer");
    command.uid(NOBODY).gid(NOBODY).current_dir(dir).args(["--quiet", "pooler.ini"]);
    let pooler = Background::spawn(&mut command);
    let listens = async || std::net::TcpStream::connect("127.0.0.1:5432").is_ok();
    eventually("PgBouncer listens", listens).await;
    pooler
}

impl Postgres {
    pub async fn start() -> Self {
        Self::with(&["fsync=off"]).await
    }

    /// `settings` are as `postgres -c` takes them.
    /// With `AENV_TEST_POOLER` set, it is behind a pooler.
    pub async fn with(settings: &[&str]) -> Self {
        Self::launch(settings, std::env::var_os("AENV_TEST_POOLER").is_some()).await
    }

    /// Behind PgBouncer in transaction mode.
    pub async fn pooled() -> Self {
        Self::launch(&["fsync=off"], true).await
    }

    async fn launch(settings: &[&str], is_pooled: bool) -> Self {
        isolate();
        let dir = TempDir::with_prefix_in("aenv-postgres-", "/tmp").unwrap();
        std::os::unix::fs::chown(dir.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        initialise(dir.path());
        let usual = ["listen_addresses=0.0.0.0", "unix_socket_directories=", "max_connections=200"];
        let settings = usual.iter().chain(settings).chain(is_pooled.then_some(&"port=5431"));
        let settings = settings.map(|setting| format!("--{setting}")).collect();
        let _pooler = if is_pooled { Some(pooler(dir.path()).await) } else { None };
        let mut postgres = Self { process: None, settings, _pooler, dir };
        postgres.restart().await;
        postgres
    }

    pub fn url(&self) -> String {
        self.url_at("127.0.0.1")
    }

    pub fn url_at(&self, host: &str) -> String {
        format!("postgres://aenv@{host}/postgres")
    }

    /// Ends all of its processes at once, so that it starts again as after a crash.
    pub fn kill(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        let _ = rustix::process::kill_process(Pid::from_child(&process), Signal::QUIT);
        let _ = process.wait();
    }

    pub async fn restart(&mut self) {
        let log = File::options().create(true).append(true).open(self.dir.path().join("log"));
        let mut postgres = command("postgres", self.dir.path());
        let mut process = postgres.args(&self.settings).stderr(log.unwrap()).spawn().unwrap();
        eventually("PostgreSQL is ready", async || {
            assert!(process.try_wait().unwrap().is_none(), "PostgreSQL ended:\n{}", self.log());
            let state = fs::read_to_string(self.dir.path().join("data/postmaster.pid"));
            state.is_ok_and(|state| state.lines().last().map(str::trim) == Some("ready"))
        })
        .await;
        self.process = Some(process);
    }

    /// Backs the database up as the manual says.
    pub fn dump(&self) -> NamedTempFile {
        let (dump, mut command) =
            (NamedTempFile::new().unwrap(), Command::new(programs().join("pg_dump")));
        output_of(command.args(["--format=custom", &self.url(), "--file"]).arg(dump.path()));
        dump
    }

    pub fn restore(&self, dump: &Path) {
        let mut command = Command::new(programs().join("pg_restore"));
        command.args(["--clean", "--if-exists", "--single-transaction", "--dbname", &self.url()]);
        output_of(command.arg(dump));
    }

    pub fn execute(&self, statement: &str) {
        output_of(Command::new(programs().join("psql")).args([&self.url(), "-c", statement]));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- PostgreSQL's log ---\n{}", self.log());
        }
    }
}
