//! E2B's own clients, unchanged. The suites are in `tests/sdk`, and `scripts/sdk-env` installs
//! what they run on. Each client runs over plain HTTP and over TLS with a domain.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_harness::{Image, Registry, Seed, Server, cache, output_of};

use crate::builds::{Hub, MIRROR};

pub const DOMAIN: &str = "sandbox.test";
pub const PYTHON_ON_BASE: [&str; 3] =
    ["--ignore=test_core.py", "--ignore=test_code_interpreter.py", "--ignore=test_templates.py"];
pub const JAVASCRIPT_ON_BASE: [&str; 3] = ["lifecycle.test.ts", "guest.test.ts", "volumes.test.ts"];

#[derive(Clone, Copy)]
enum Edge {
    /// With the variables that `aenv env` prints.
    Plain,
    /// With only the API's URL, the key and the authority, so all else must come from replies.
    Tls,
}

struct Rig {
    server: Server,
    edge: Edge,
}

fn suites() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/sdk")
}

impl Rig {
    async fn start(seed: Seed, edge: Edge) -> Self {
        let flags: &[&str] = match edge {
            Edge::Plain => &[],
            Edge::Tls => &["--domain", DOMAIN],
        };
        Self { server: Server::with(seed, &[flags, &MIRROR].concat()).await, edge }
    }

    /// One whose template `pulled` has come from a registry.
    async fn pulled(edge: Edge) -> Self {
        let rig = Self::start(Seed::Tiny, edge).await;
        let (registry, layout) = (Registry::start().await, tempfile::tempdir().unwrap());
        let image = registry.push(&Image::tiny().write(layout.path()), "team/tiny:1");
        output_of(rig.server.cli().args(["pull", &image, "--name", "pulled"]));
        rig
    }

    fn sdks(&self) -> Sdks {
        match self.edge {
            Edge::Plain => Sdks::plain(self.server.cli()),
            Edge::Tls => Sdks::over_tls(&self.server.key(), self.server.dir(), "127.0.0.1"),
        }
    }

    fn python(&self, arguments: &[&str]) {
        self.sdks().python(arguments);
    }

    fn node(&self, arguments: &[&str]) {
        self.sdks().node(arguments);
    }
}

/// The clients, pointed at one server.
pub struct Sdks {
    pub variables: BTreeMap<String, String>,
    /// Where the names under the domain lead, if it has one.
    address: Option<String>,
}

impl Sdks {
    pub fn plain(mut cli: Command) -> Self {
        let printed = output_of(cli.args(["env", "--output", "json"]));
        Self { variables: serde_json::from_str(&printed).unwrap(), address: None }
    }

    pub fn over_tls(key: &str, data_dir: &Path, address: &str) -> Self {
        let authority = data_dir.join("ca.crt").display().to_string();
        let variables = [
            ("E2B_API_URL", format!("https://api.{DOMAIN}:8000")),
            ("E2B_API_KEY", key.to_owned()),
            ("SSL_CERT_FILE", authority.clone()),
            ("NODE_EXTRA_CA_CERTS", authority),
        ];
        let variables = variables.map(|(name, value)| (name.to_owned(), value)).into();
        Self { variables, address: Some(address.into()) }
    }

    pub fn python(&self, arguments: &[&str]) {
        self.run("python", &[&["pytest"], arguments].concat());
    }

    /// The tests of our own package, on `template`.
    pub fn package(&mut self, template: &str, arguments: &[&str]) {
        self.variables.insert("TEMPLATE".into(), template.into());
        self.python(&[&["-c", "pytest.ini", "../../../python/tests"], arguments].concat());
    }

    pub fn node(&self, arguments: &[&str]) {
        // One file at a time, as some tests expect to find no sandbox but their own.
        let runner = ["node", "--test", "--test-concurrency=1", "--test-timeout=600000"];
        self.run("js", &[&runner[..], &["--test-reporter=spec"], arguments].concat());
    }

    pub fn run(&self, language: &str, words: &[&str]) {
        let tools = cache().join("sdk");
        assert!(tools.join(language).join("stamp").exists(), "run scripts/sdk-env first");
        let own = tools.join(language);
        let path = format!("{0}/bin:{0}/node_modules/.bin:/usr/bin:/bin", own.display());
        let home = tempfile::tempdir().unwrap();

        let mut command = Command::new("env");
        command.current_dir(suites().join(language)).env_clear().envs(&self.variables);
        command.envs(std::env::var("AENV_MODEL_SEED").map(|seed| ("AENV_MODEL_SEED", seed)));
        command.env("PATH", path).env("HOME", home.path());
        command.env("PYTHONPATH", suites().join("../../python"));
        command.env("PYTHONDONTWRITEBYTECODE", "1").env("NO_UPDATE_NOTIFIER", "1");
        if let Some(address) = &self.address {
            command.arg("python3").arg(suites().join("wildcard_dns.py")).args([DOMAIN, address]);
        }
        let output = command.args(words).output().unwrap();
        print!("{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        assert!(output.status.success(), "`{}` failed", words.join(" "));
    }
}

#[tokio::test]
async fn python_uses_an_image_from_a_registry_over_plain_http() {
    Rig::pulled(Edge::Plain).await.python(&["test_core.py"]);
}

#[tokio::test]
async fn python_uses_the_whole_api_over_tls() {
    Rig::start(Seed::Base, Edge::Tls).await.python(&PYTHON_ON_BASE);
}

#[tokio::test]
async fn javascript_uses_an_image_from_a_registry_over_tls() {
    Rig::pulled(Edge::Tls).await.node(&["core.test.ts"]);
}

#[tokio::test]
async fn javascript_uses_the_whole_api_over_plain_http() {
    Rig::start(Seed::Base, Edge::Plain).await.node(&JAVASCRIPT_ON_BASE);
}

#[tokio::test]
async fn python_builds_templates_over_plain_http() {
    let (rig, _hub) = (Rig::start(Seed::Tiny, Edge::Plain).await, Hub::start().await);
    rig.python(&["test_templates.py"]);
}

#[tokio::test]
async fn javascript_builds_a_template_over_tls() {
    let (rig, _hub) = (Rig::start(Seed::Tiny, Edge::Tls).await, Hub::start().await);
    rig.node(&["templates.test.ts"]);
}

#[tokio::test]
async fn e2bs_cli_works_over_plain_http() {
    Rig::start(Seed::Tiny, Edge::Plain).await.node(&["cli.test.ts"]);
}

#[tokio::test]
async fn e2bs_cli_works_over_tls() {
    Rig::start(Seed::Tiny, Edge::Tls).await.node(&["--test-name-pattern=^exec", "cli.test.ts"]);
}

#[tokio::test]
async fn the_code_interpreter_works_over_plain_http() {
    Rig::start(Seed::CodeInterpreter, Edge::Plain).await.python(&["test_code_interpreter.py"]);
}

#[tokio::test]
async fn the_code_interpreter_works_over_tls() {
    let some = ["test_code_interpreter.py", "-k", "state_is_kept or callbacks or a_fork"];
    Rig::start(Seed::CodeInterpreter, Edge::Tls).await.python(&some);
}

/// They need Python 3.12, and `scripts/test` skips them without it.
mod frameworks {
    use super::*;

    async fn run(script: &str) {
        run_on(Seed::Tiny, script).await;
    }

    async fn run_on(seed: Seed, script: &str) {
        let (rig, _hub) = (Rig::start(seed, Edge::Plain).await, Hub::start().await);
        rig.sdks().run("frameworks", &["python", script]);
        assert!(rig.server.sandboxes(&Default::default()).await.unwrap().is_empty());
    }

    #[tokio::test]
    async fn harbor_builds_and_runs_its_tasks() {
        run("run_harbor.py").await;
    }

    #[tokio::test]
    async fn harbor_on_our_environment_builds_stages_grades_apart_and_retries_a_fault() {
        run("run_own_harbor.py").await;
    }

    #[tokio::test]
    async fn the_check_of_harbor_tasks_tells_sound_tasks_from_wrong_rewards_and_errors() {
        run("run_check.py").await;
    }

    #[tokio::test]
    async fn inspect_builds_and_runs_an_evaluation() {
        run("run_inspect.py").await;
    }

    #[tokio::test]
    async fn inspect_on_our_provider_passes_its_own_checks_and_does_not_score_a_fault() {
        run_on(Seed::Base, "run_own_inspect.py").await;
    }
}

/// Frameworks for agents, each with a scripted model.
mod agents {
    use super::*;

    async fn run(seed: Seed, directory: &str, script: &str) {
        Rig::start(seed, Edge::Plain).await.sdks().run(directory, &["python", script]);
    }

    #[tokio::test]
    #[ignore = "long: its packages are slow to install"]
    async fn openai_agents_finishes_an_episode() {
        run(Seed::Base, "openai-agents", "run_openai_agents.py").await;
    }

    #[tokio::test]
    #[ignore = "long: its packages are slow to install"]
    async fn deepagents_finishes_an_episode() {
        run(Seed::Base, "swe", "run_deepagents.py").await;
    }

    #[tokio::test]
    #[ignore = "long: its packages are slow to install"]
    async fn smolagents_finishes_an_episode() {
        run(Seed::CodeInterpreter, "swe", "run_smolagents.py").await;
    }

    #[tokio::test]
    #[ignore = "long: its packages are slow to install"]
    async fn verifiers_finishes_an_episode_through_a_reverse_forward() {
        const IMAGE: &str = "127.0.0.1:5000/agent";
        let (rig, _registry) = (Rig::start(Seed::Base, Edge::Plain).await, Registry::start().await);
        let dockerfile = tempfile::NamedTempFile::new().unwrap();
        let text = "FROM base\nUSER root\nCOPY . /wheels\nENV UV_FIND_LINKS=/wheels UV_DEFAULT_INDEX=file:///wheels\n\
                    RUN pip install --no-index --find-links /wheels uv";
        std::fs::write(&dockerfile, text).unwrap();
        let mut build = rig.server.cli();
        build.args(["build", "--name=agent", "--lazy", "--file"]).arg(dockerfile.path());
        output_of(build.arg(cache().join("sdk/guest/wheels")));
        output_of(rig.server.cli().args(["push", "agent", IMAGE]));
        let mut sdks = rig.sdks();
        let labelled = ["--metadata", "runtime=verifiers"];
        let _forward = crate::forwards::forward_to(rig.server.cli(), &labelled, 9000);
        sdks.variables.insert("IMAGE".into(), IMAGE.into());
        sdks.run("verifiers", &["python", "run_verifiers.py"]);
    }
}
