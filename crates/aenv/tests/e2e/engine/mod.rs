//! `aenv docker`, through Docker's own command line.

mod containers;
mod faults;
mod images;
mod stacks;

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aenv_harness::{Background, Server, cache, output_of};
use tempfile::TempDir;

pub const RUN: &str = "training";

/// An `aenv docker` of the test's own, whose containers are small unless they ask for more.
pub struct Engine {
    process: Background,
    dir: TempDir,
}

/// A command's exit code, standard output and standard error.
type Outcome = (i32, String, String);

impl Engine {
    pub fn start(server: &Server) -> Self {
        Self::of(server.cli(), &["--cpu=1", "--memory=256"])
    }

    pub fn of(cli: Command, flags: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { process: Self::serve(cli, &dir.path().join("socket"), flags), dir }
    }

    fn serve(mut cli: Command, socket: &Path, flags: &[&str]) -> Background {
        cli.args(["docker", "--run", RUN, "--socket"]).arg(socket).args(flags);
        let (mut process, mut line) =
            (Background::spawn(cli.stdout(Stdio::piped())), String::new());
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(
            line,
            format!("export DOCKER_HOST=unix://{} DOCKER_BUILDKIT=0\n", socket.display())
        );
        process
    }

    /// Kills it, and starts another on the socket that it has left behind.
    fn replace(&mut self, server: &Server) {
        self.process.0.kill().unwrap();
        self.process.0.wait().unwrap();
        self.process = Self::serve(server.cli(), &self.socket(), &["--cpu=1", "--memory=256"]);
    }

    fn socket(&self) -> PathBuf {
        self.dir.path().join("socket")
    }

    /// What leads Docker's clients to it.
    pub fn variables(&self) -> [(String, String); 3] {
        let config = self.dir.path().join("config").display().to_string();
        let host = format!("unix://{}", self.socket().display());
        [("DOCKER_HOST", host), ("DOCKER_CONFIG", config), ("DOCKER_BUILDKIT", "0".into())]
            .map(|(name, value)| (name.to_owned(), value))
    }

    /// `line` is split into words as a shell would.
    fn docker(&self, line: &str) -> Command {
        let mut command = Command::new(cache().join("docker/bin/docker"));
        command.envs(self.variables()).current_dir(&self.dir).args(shlex::split(line).unwrap());
        command
    }

    fn ok(&self, line: &str) -> String {
        output_of(&mut self.docker(line)).trim_end().to_owned()
    }

    fn with_input(&self, line: &str, input: &[u8]) -> Outcome {
        let mut command = self.docker(line);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
        std::thread::spawn(move || stdin.write_all(&input));
        outcome(child)
    }

    fn outcome(&self, line: &str) -> Outcome {
        self.with_input(line, b"")
    }

    fn spawn(&self, line: &str) -> std::process::Child {
        self.docker(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Asserts that the command fails, and that its error has these words.
    fn refuses(&self, line: &str, words: &str) {
        let (code, _, said) = self.outcome(line);
        assert!(code != 0 && said.contains(words), "`{line}` gave {code}: {said}");
    }

    fn inspect(&self, name: &str, field: &str) -> String {
        self.ok(&format!("inspect --format '{{{{{field}}}}}' {name}"))
    }
}

fn outcome(child: std::process::Child) -> Outcome {
    let output = child.wait_with_output().unwrap();
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}
