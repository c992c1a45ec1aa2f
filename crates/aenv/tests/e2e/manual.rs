//! The manual: every command in its guides is run, and every link is followed.
//!
//! A guide's `sh` blocks run in one shell, in an empty directory. A block whose fence has
//! `title=PATH` is saved as that file. Other `python` blocks that follow each other are one program.

use std::fs;
use std::path::{Path, PathBuf};

use aenv_harness::{Seed, Server, binary, cache};

use crate::builds::{Hub, MIRROR};
use crate::sdk::Sdks;

/// These need the package registries or the port of the test's own server, which is in their place.
const DONE_BY_THE_HARNESS: [&str; 4] =
    ["scripts/quickstart", "python3 -m venv", "pip install", "sudo aenv serve"];
/// These need programs that not every host can install, so they have tests of their own.
const DOCKER_GUIDE: &str = "docker-clients.md";
const FRAMEWORKS_GUIDE: &str = "harbor-and-inspect.md";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn pages(dir: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(root().join(dir)).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

fn script(guide: &str) -> String {
    let (mut script, mut program) = (String::new(), String::new());
    let quote = |text: &str| shlex::try_quote(text).unwrap().into_owned();
    for block in guide.split("```").skip(1).step_by(2).chain(["sh\n"]) {
        let (fence, text) = block.split_once('\n').unwrap();
        match fence.split_once(" title=") {
            Some((_, path)) => {
                script +=
                    &format!("mkdir -p $(dirname {path}); printf %s {} > {path}\n", quote(text));
            }
            None if fence == "python" => program += text,
            None if fence == "sh" => {
                if !program.is_empty() {
                    script += &format!("python -c {}\n", quote(&std::mem::take(&mut program)));
                }
                let is_run =
                    |line: &&str| !DONE_BY_THE_HARNESS.iter().any(|it| line.starts_with(it));
                script.extend(text.split_inclusive('\n').filter(is_run));
            }
            None => assert_eq!(fence, "text", "a guide's block is run, saved, or is output"),
        }
    }
    script
}

/// `tools` names the Python environment, and `preparation` is a script that comes first.
async fn follow(guides: &[PathBuf], tools: &str, preparation: &str) {
    let (server, _hub) = (Server::with(Seed::Base, &MIRROR).await, Hub::start().await);
    let mut sdks = Sdks::plain(server.cli());
    sdks.variables.insert("AENV_DATA_DIR".into(), server.dir().display().to_string());
    sdks.variables.insert("AENV_CONFIG".into(), "/dev/null".into());
    let programs = [binary().parent().unwrap(), &cache().join("docker/bin")]
        .map(|it| it.display().to_string());
    let start = format!(
        "cd; PATH={}:$PATH:/usr/sbin; sudo() {{ \"$@\"; }}; trap 'jobs -p | xargs -r kill || true' EXIT",
        programs.join(":")
    );
    for guide in guides {
        let script = script(&fs::read_to_string(guide).unwrap());
        assert!(script.contains("aenv "), "{} has no command", guide.display());
        sdks.run(
            tools,
            &["bash", "-euxo", "pipefail", "-c", &format!("{start}\n{preparation}\n{script}")],
        );
    }
}

#[tokio::test]
async fn the_commands_in_the_guides_run() {
    let mut guides = pages("docs/guides");
    guides.retain(|it| !it.ends_with(DOCKER_GUIDE) && !it.ends_with(FRAMEWORKS_GUIDE));
    guides.sort();
    follow(&guides, "python", "").await;
}

#[tokio::test]
async fn dockers_commands_in_the_guides_run() {
    follow(&[root().join("docs/guides").join(DOCKER_GUIDE)], "python", "").await;
}

mod frameworks {
    use super::*;

    #[tokio::test]
    async fn the_commands_of_harbor_and_inspect_in_the_guides_run() {
        // The package is on the path and not installed, so this adds what Inspect finds it by.
        let installed = r"info=site/aenv_sandbox-0.dist-info; mkdir -p $info; PYTHONPATH+=:$PWD/site
            printf 'Name: aenv-sandbox\nVersion: 0\n' > $info/METADATA
            printf '[inspect_ai]\naenv = aenv.inspect\n' > $info/entry_points.txt";
        follow(&[root().join("docs/guides").join(FRAMEWORKS_GUIDE)], "frameworks", installed).await;
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_index_has_every_page() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    let (index, mut broken) =
        (fs::read_to_string(root().join("docs/README.md")).unwrap(), Vec::new());
    let manual = ["docs/guides", "docs/reference", "docs/internals"].map(pages).concat();
    for page in manual.iter().chain(&pages("docs")).chain(&pages(".")) {
        let text = fs::read_to_string(page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has =
                |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == heading);
            let leads =
                file.exists() && (heading.is_empty() || fs::read_to_string(file).is_ok_and(has));
            broken.extend(
                (!leads && !link.contains("://")).then(|| format!("{}: {link}", page.display())),
            );
        }
    }
    let unlisted =
        manual.iter().filter(|it| !index.contains(it.file_name().unwrap().to_str().unwrap()));
    broken.extend(unlisted.map(|it| it.display().to_string()));
    assert_eq!(broken, [""; 0]);
}
