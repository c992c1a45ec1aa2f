//! The same Dockerfiles under BuildKit, in the template `docker`, and here.
//!
//! `AENV_MODEL_SEED` chooses other generated ones.

use std::collections::BTreeSet;
use std::process::Command;

use aenv_catalog::{BuildFilter, Catalog, PageRequest};
use aenv_client::Sandbox;
use aenv_harness::{Image, Seed, Server, Shell, output_of};
use serde_json::{Value, json};

use super::meaning::{build, on_disk};
use super::{sandbox, write};
use crate::recovery::model::Dice;

const GENERATED: usize = 45;

const CONTEXT: &str = r#"
    mkdir -p r/bin r/etc r/usr/lib r/dev r/proc r/sys r/srv/old r/home/app; cp /bin/busybox r/bin
    for name in sh env ln mkdir sort id chown rm; do ln -s busybox r/bin/$name; done
    printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n' > r/etc/passwd
    printf 'root:x:0:\napp:x:1001:\nstaff:x:50:app\n' > r/etc/group
    ln -s usr/lib r/lib; echo old > r/srv/old/a.txt; echo live > r/srv/target; chmod 1777 r/srv
    ln -s target r/srv/live; ln -s /far/away r/srv/dangling; ln -s old r/srv/dirlink
    chown 1000:1001 r/home/app; chmod 700 r/home/app; tar -C r -cf root.tar .; rm -r r
    mkdir -p dir/sub/deep dir/empty old 'with space'; echo a > a.txt; echo b > b.txt; echo c > c.md
    echo h > .hidden; echo x > dir/x.txt; echo y > dir/sub/y.md; echo z > dir/sub/deep/z.txt
    echo s > 'with space/s.txt'; echo n > old/a.txt; echo l > dir/live; echo t > tool; echo q > 'q[1].txt'
    chmod 4755 tool; chmod 600 b.txt; chmod 2750 dir/sub; chmod 700 old; chown 7:8 a.txt dir/x.txt
    ln -s a.txt filelink; ln -s dir/sub dirlink; ln -s ../a.txt dir/up; ln -s /nowhere dir/broken
    mkdir -p t/old t/dirlink; echo 1 > t/old/one; ln t/old/one t/two; ln -s two t/live; echo 3 > t/dirlink/three
    chown -R 3:4 t; chmod 711 t/old; (cd t; tar -czf ../pack.tar.gz *); rm -r t; gzip < a.txt > plain.gz"#;
const BASE: &str = "FROM scratch AS base\nADD root.tar /\n";
const SHOW: &str = "RUN (env | sort; id -u; id -G; pwd) > /srv/seen";

/// Each is a `.dockerignore`, and what follows [`BASE`].
const WRITTEN: [(&str, &str); 25] = [
    ("", "FROM scratch\nCOPY --from=base / /"),
    ("", "FROM scratch AS x\nCOPY a.txt /opt/note\nFROM base\nCOPY --from=x / /"),
    ("", "RUN chown -R app:staff /usr/lib && rm -rf /lib/modules"),
    ("", "COPY dir /srv/dangling\nCOPY a.txt /srv/live\nCOPY b.txt /srv/dirlink"),
    ("", "WORKDIR /srv/dangling/below\nCOPY a.txt .\nRUN pwd -P > here"),
    ("", "COPY a.txt /srv/dangling"),
    ("", "ADD pack.tar.gz /srv"),
    ("", "ADD pack.tar.gz plain.gz a.txt /new/place/"),
    ("", "COPY --chown=app dir /home/app/new/dir\nCOPY --chown=5:staff *.txt /other/"),
    ("", "COPY --chmod=640 dir /srv/old"),
    ("", "COPY absent* /none/\nCOPY q[[]1].txt ?.md /some/"),
    ("", "COPY [\"with space/s.txt\", \"/srv/with space/\"]"),
    ("", "USER app\nWORKDIR /made/by/app\nCOPY a.txt b\nWORKDIR ../up"),
    ("", "ENV V=old\nFROM base\nARG V\nRUN echo $V > /v\nENV W=$V\nENV V=last"),
    ("", "ARG A=1\nENV A=2 B=$A\nARG B=3\nENV C=${B:+set}${NONE:-unset} D='$A' E=\"\\$A $A\""),
    ("", "ARG KEPT=inherited\nFROM base\nENV PATH=/x:$PATH SEEN=$KEPT"),
    (
        "",
        "ONBUILD COPY a.txt /triggered\nONBUILD ENV T=1\nFROM base AS middle\nRUN echo >> /triggered\nFROM middle",
    ),
    ("", "SHELL [\"/bin/env\", \"BY=shell\", \"/bin/sh\", \"-c\"]\nFROM base\nUSER 1000:staff"),
    (
        "",
        "RUN echo own > /etc/hostname; mkdir /tmp\nFROM scratch\nCOPY --from=base /etc /srv/dirlink /copy/",
    ),
    ("", "COPY . /all\nFROM scratch\nCOPY --from=0 /all/d*/s* /all/filelink /picked/"),
    ("*.txt\n!b.txt", "COPY . /all"),
    ("**/*.txt\n/dir/sub\n!dir/sub/deep", "COPY . /all"),
    ("*\n!dir\ndir/*/*.md\n!root.tar", "COPY . /all"),
    ("dir/**\n!dir/sub/deep/z.txt\n.*\n  old/  ", "COPY . /all"),
    ("a.txt", "COPY a.txt /"),
];

/// Fills each `{name}` with one of its values.
const STEPS: [&str; 12] = [
    "COPY {option} {source} {place}",
    "COPY {option} {source} {place}",
    "COPY {option} {source} {source} {directory}/",
    "COPY --from=other {option} {other} {place}",
    "ADD {archive} {directory}",
    "WORKDIR {directory}",
    "USER {user}",
    "ENV {name}={value}",
    "ARG {name}={value}",
    "ARG {name}",
    "RUN mkdir -p /srv/$V; ln -s {directory} /srv/late || true",
    "RUN echo $V $W >> /srv/log || true",
];
const VALUES: [(&str, &str); 9] = [
    ("{option}", "|||--chown=app|--chown=9|--chown=app:staff|--chmod=750"),
    (
        "{source}",
        "a.txt|tool|dir|dir/|dir/sub|dir/*|filelink|dirlink|old|./dir/../b.txt|dir/up|dirlink/y.md",
    ),
    (
        "{other}",
        "/from|/from/dir|/from/a.txt|/from/dirlink|/from/filelink|/from/dir/sub/*|from/tool",
    ),
    ("{archive}", "pack.tar.gz|plain.gz|dir|*.gz"),
    ("{place}", "{directory}|{directory}/|/srv/live|/srv/target|name|."),
    (
        "{directory}",
        "/srv|/srv/old|/srv/dirlink|/srv/dangling|/srv/late|/lib|/lib/new|/a/b|rel|../up|/v/$V",
    ),
    ("{user}", "app|0|1000|app:staff|77"),
    ("{name}", "V|W"),
    ("{value}", "one|$V|${W:-two}|x$W|\"a${V:+b}\""),
];

fn generate(dice: &mut Dice) -> String {
    let steps = Vec::from_iter((0..5).map(|_| STEPS[dice.below(STEPS.len())]));
    let mut text = format!("FROM base AS other\nCOPY . /from\nFROM base\n{}", steps.join("\n"));
    for (name, values) in VALUES {
        let values = Vec::from_iter(values.split('|'));
        while text.contains(name) {
            text = text.replacen(name, values[dice.below(values.len())], 1);
        }
    }
    text
}

/// The mount points are left out, as each builder makes them at its own times.
const DESCRIBE: &str = r#"
    list() { busybox find . -mindepth 1 ! -regex '\./\(dev\|proc\|sys\|lost+found\)' "$@"; }
    list -exec busybox stat -c '%N %f %u:%g' {} +; list -type f -exec busybox md5sum {} +
    list -type f -links +1; busybox cat srv/seen 2>&- || true"#;

async fn by_docker(docker: &Sandbox, ignore: &str, dockerfile: &str) -> Result<String, String> {
    docker.write_file("/tmp/context/Dockerfile", dockerfile).await.unwrap();
    docker.write_file("/tmp/context/.dockerignore", ignore).await.unwrap();
    let script = format!(
        r#"set -e; DOCKER_BUILDKIT=1 docker build --progress=plain --build-arg W=given -t case /tmp/context >&2
        layers=$(docker inspect -f '{{{{.GraphDriver.Data.UpperDir}}}}:{{{{.GraphDriver.Data.LowerDir}}}}' case)
        mount -t overlay -o "lowerdir=${{layers%:<no value>}}:/tmp/empty" image /mnt; cd /mnt; {DESCRIBE}
        docker inspect -f '{{{{json .Config}}}}' case"#
    );
    let in_private = aenv_client::Command::new("unshare", ["--mount", "sh", "-c", &script]);
    let command = aenv_client::Command { user: Some("root".into()), ..in_private };
    let output = docker.start(&command).await.unwrap().wait().await.unwrap();
    if output.code != 0 {
        return Err(String::from_utf8_lossy(&output.stderr).lines().last().unwrap().to_owned());
    }
    let text = String::from_utf8(output.stdout).unwrap();
    let (tree, config) = text.trim_end().rsplit_once('\n').unwrap();
    let config: Value = serde_json::from_str(config).unwrap();
    let env = BTreeSet::from_iter(config["Env"].as_array().unwrap().iter().flat_map(Value::as_str));
    let workdir = aenv_types::build::join("/", config["WorkingDir"].as_str().unwrap());
    Ok(format!("{tree}\n{}", json!([config["User"], workdir, env])))
}

async fn settings(server: &Server) -> Value {
    let catalog = Catalog::open(&server.dir().join("private/catalog.db")).await.unwrap();
    let filter = BuildFilter { template: Some("case"), ..BuildFilter::default() };
    let builds =
        catalog.templates.builds(&aenv_types::Team::default(), &filter, &PageRequest::ALL).await;
    let defaults = builds.unwrap().items.remove(0).snapshot.manifest.defaults;
    let env =
        BTreeSet::from_iter(defaults.env.iter().map(|(name, value)| format!("{name}={value}")));
    json!([defaults.user.unwrap_or_default(), defaults.workdir, env])
}

/// The modes that `--chmod` gives to `dir/sub` and `tool`, with their set-id bits and without.
const SET_ID_MODES: [(&str, &str); 3] =
    [(" 45a0 ", " 41a0 "), (" 45e8 ", " 41e8 "), (" 89e8 ", " 81e8 ")];
/// `docs/reference/templates.md` lists these differences. Each is a build that only BuildKit refuses.
const ACCEPTED_HERE: [&str; 2] = ["cannot copy to non-directory", "\"/nowhere\" not found"];

#[tokio::test]
#[ignore = "long: Docker builds each under emulation"]
async fn seventy_dockerfiles_give_the_trees_and_the_settings_that_buildkit_gives() {
    let (server, dir) = (Server::with(Seed::Docker, &[]).await, tempfile::tempdir().unwrap());
    server.pull_image(&Image::tiny(), "tiny").await.unwrap();
    output_of(Command::new("sh").args(["-ec", CONTEXT]).current_dir(&dir));
    let docker = sandbox(&server, "docker").await;
    let tar = Command::new("tar").args(["-c", "."]).current_dir(&dir).output().unwrap().stdout;
    docker.write_file("/tmp/context.tar", tar).await.unwrap();
    docker
        .sh("cd /tmp; mkdir context empty; sudo tar -C context -xpf context.tar
        sudo tar -C /usr -xf context/root.tar ./bin/busybox")
        .await;
    let mut dice = Dice::seeded();
    let written = WRITTEN.map(|(ignore, text)| (ignore, text.to_owned()));
    let cases = written.into_iter().chain((0..GENERATED).map(|_| ("", generate(&mut dice))));

    let (mut differences, mut built) = (Vec::new(), 0);
    for (ignore, text) in cases {
        let has_shell = !text.rsplit("FROM ").next().unwrap().starts_with("scratch");
        let dockerfile = format!("{BASE}{text}\n{}\n", if has_shell { SHOW } else { "" });
        write(dir.path(), &[(".dockerignore", ignore)]);
        let ours = match build(&server, dir.path(), "case", &dockerfile, &["--build-arg=W=given"]) {
            Ok(()) => Ok(format!(
                "{}\n{}",
                on_disk(&server, "case", DESCRIBE).await,
                settings(&server).await
            )),
            Err(log) => Err(log),
        };
        let difference = match (by_docker(&docker, ignore, &dockerfile).await, ours) {
            (Ok(theirs), Ok(ours)) => {
                built += 1;
                // With `--chmod`, this old BuildKit keeps the set-id bits of a source. Today's does not.
                let plain = |text: String| {
                    SET_ID_MODES.iter().fold(text, |text, (a, b)| text.replace(a, b))
                };
                let theirs = if text.contains("--chmod") { plain(theirs) } else { theirs };
                let ours = if text.contains("--chmod") { plain(ours) } else { ours };
                let [theirs, ours] = [&theirs, &ours].map(|text| BTreeSet::from_iter(text.lines()));
                let only = |a: &BTreeSet<&str>, b, whose| {
                    String::from_iter(a.difference(b).map(|line| format!("{whose} {line}\n")))
                };
                only(&theirs, &ours, "Docker:") + &only(&ours, &theirs, "aenv:  ")
            }
            (Err(_), Err(_)) => String::new(),
            (Err(why), Ok(_)) if ACCEPTED_HERE.iter().any(|it| why.contains(it)) => String::new(),
            (Err(why), Ok(_)) => format!("only Docker fails: {why}"),
            (Ok(_), Err(log)) => format!("only aenv fails: {log}"),
        };
        if !difference.is_empty() {
            eprintln!("{ignore}\n{text}\n{difference}");
            differences.push(text);
        }
    }
    eprintln!("both built {built}");
    assert!(
        differences.is_empty() && built >= 50,
        "{} differ, of which the log has each",
        differences.len()
    );
}
