//! What builds share, and what is left of those that fail.

use std::fs;

use aenv_client::StatusCode;
use aenv_harness::{Seed, Server, Shell, eventually};
use aenv_types::build::{BuildRequest, Secret, Tally};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{build, outcome, request, sandbox, write};
use crate::replies::AsRows;

/// Each run of it writes another file, so equal files are of one run.
const SHARED: &str = "FROM tiny\nRUN head -c 18 /dev/urandom | xxd -p | tee /shared\n";

fn total(tallies: impl IntoIterator<Item = Tally>) -> [u32; 3] {
    tallies.into_iter().fold([0; 3], |[run, cached, boots], tally| {
        [run + tally.steps_run, cached + tally.steps_cached, boots + tally.boots]
    })
}

#[tokio::test]
async fn a_step_runs_once_however_many_builds_want_it() {
    let server = Server::with(Seed::Tiny, &["--pool-memory", "0"]).await;
    // gVisor boots for each step.
    let (before, second_boot) = (server.blobs(), u32::from(aenv_harness::on_gvisor()));
    let first =
        BuildRequest { lazy: false, ..request("app", &format!("{SHARED}RUN echo 1 > /last")) };
    let other = BuildRequest { name: "other".into(), ..first.clone() };

    let all =
        join_all([&first, &first, &other, &first].map(|request| build(&server, request))).await;
    let written: Vec<_> = all.iter().flat_map(|(_, log)| log).filter(|l| l.len() == 36).collect();
    assert_eq!(written.len(), 1, "{all:?}");
    assert_eq!(
        total(all.iter().map(|(ended, _)| *ended.as_ref().unwrap())),
        [2, 6, 2 + second_boot]
    );

    let stored = server.blobs();
    assert_eq!(total([build(&server, &first).await.0.unwrap()]), [0, 2, 0]);
    assert!(server.blobs().keys().all(|blob| stored.contains_key(blob)));

    let changed = request("app", &format!("{SHARED}RUN cat /shared; test ! -e /last"));
    let (ended, log) = build(&server, &changed).await;
    assert_eq!(total([ended.unwrap()]), [1, 1, 1]);
    assert!(log.contains(written[0]), "{log:?}");

    // The same steps as a stage of a file outside the context, whose other ways to build all fail.
    let dir = tempfile::tempdir().unwrap();
    let stages = changed.dockerfile.replace("FROM tiny", "FROM tiny AS wanted") + "\nFROM absent";
    write(dir.path(), &[("context/Dockerfile", "FROM absent"), ("stages", &stages)]);
    let by_flags = |more: &[&str]| {
        let flags =
            "build context -f stages --target wanted --name app --memory 256 --lazy -o json";
        let (_, printed, notes) =
            outcome(server.cli().current_dir(&dir).args(flags.split(' ')).args(more));
        let work = serde_json::from_str::<Value>(&printed).expect(&notes)["work"].take();
        (total([serde_json::from_value(work).unwrap()]), notes)
    };
    assert_eq!(by_flags(&[]).0, [0, 2, 0]);
    let (work, notes) = by_flags(&["--no-cache"]);
    assert_eq!(work, [2, 0, 1 + second_boot]);
    assert!(!notes.contains(written[0].as_str()), "{notes}");

    let sandbox = sandbox(&server, "other").await;
    assert_eq!(sandbox.sh("cat /shared /last").await, format!("{}\n1", written[0]));
    sandbox.kill().await.unwrap();
    for name in ["app", "other"] {
        server.delete_template(name).await.unwrap();
    }
    eventually("the steps are deleted", async || server.blobs() == before).await;
}

#[tokio::test]
async fn a_failing_step_is_named_and_leaves_the_name_where_it_was() {
    let (server, tasks) = (Server::start().await, tempfile::tempdir().unwrap());
    let failing = format!("{SHARED}\nRUN seq 100; \\\n  echo no such package; exit 3\n");
    let files = [("tiny/Dockerfile", &*failing), ("typo/Dockerfile", "FROM tiny\nRUNN x")];
    write(tasks.path(), &[files[0], files[1], ("Fine One/environment/Dockerfile", "FROM tiny")]);
    let previous = server.templates().await.rows().unwrap();
    let build_all = || {
        let (succeeded, printed, notes) =
            outcome(server.cli().arg("build").arg("--lazy").arg(tasks.path()));
        let outcomes: Vec<Value> = serde_json::from_str(&printed).expect(&notes);
        (succeeded, Value::from_iter(outcomes.iter().map(|o| o["status"].clone())), outcomes, notes)
    };

    let (succeeded, statuses, _, notes) = build_all();
    assert_eq!((succeeded, statuses), (false, json!(["built", "failed", "failed"])));
    for words in ["line 4: `RUN seq", "exit code 3", "! 100\n  ! no such package", "line 2: `RUNN`"]
    {
        assert!(notes.contains(words), "{notes}");
    }
    assert!(server.templates().await.rows().unwrap().contains(&previous[0]));

    // The step before the failure is still cached, and what is built is left alone.
    write(tasks.path(), &[("tiny/Dockerfile", SHARED), ("typo/Dockerfile", SHARED)]);
    fs::rename(tasks.path().join("tiny"), tasks.path().join("mended")).unwrap();
    let (succeeded, statuses, outcomes, _) = build_all();
    assert_eq!((succeeded, statuses), (true, json!(["unchanged", "built", "built"])));
    assert_eq!(outcomes[1]["work"], json!({"steps_run": 0, "steps_cached": 1, "boots": 0}));
    assert_eq!(outcomes[0]["name"], "fine-one");
}

#[tokio::test]
async fn a_secret_reaches_no_layer_log_or_memory_and_a_cache_outlasts_its_build() {
    let server = Server::start().await;
    let value = "correct-horse-battery-staple";
    let cache = "--mount=type=cache,target=/cache,sharing=locked";
    let dockerfile = format!(
        "FROM tiny\nRUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY {cache} \
         cat /run/secrets/key; echo \" and $KEY\"; echo $KEY | wc -c > /length; \
         echo kept-$((6*7))-times > /cache/file\n"
    );
    let secrets = [("key".into(), Secret(value.into()))].into();
    let first = BuildRequest { secrets, lazy: false, ..request("app", &dockerfile) };
    let (ended, log) = build(&server, &first).await;
    ended.unwrap();
    assert!(log.contains(&"*** and ***".into()), "{log:?}");
    sandbox(&server, "app")
        .await
        .sh("grep 29 /length && ! ls -d /run/secrets && ! ls -d /cache")
        .await;

    let search = |text: &str, place: &str| {
        let mut grep = std::process::Command::new("grep");
        outcome(
            grep.args(["-rlF", "--exclude-dir=run", "--exclude-dir=kernel", text])
                .arg(server.dir().join(place)),
        )
        .1
    };
    assert_eq!(search(value, ""), "");
    assert_eq!(search("kept-42-times", "private/store"), "");
    assert_ne!(search("/length", "private"), "");

    let (_, log) =
        build(&server, &request("other", &format!("FROM tiny\nRUN {cache} cat /cache/file"))).await;
    assert!(log.contains(&"kept-42-times".into()), "{log:?}");
    let required = request("other", "FROM tiny\nRUN --mount=type=secret,id=key,required true");
    assert!(build(&server, &required).await.0.unwrap_err().message.contains("was not given"));

    assert_ne!(search("kept-42-times", "private/volumes"), "");
    server.collect().await.unwrap();
    eventually("the cache is deleted", async || {
        search("kept-42-times", "private/volumes").is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_build_streams_its_log_and_ends_when_it_is_cancelled_or_the_server_dies() {
    let mut server = Server::start().await;
    let endless = request("app", "FROM tiny\nRUN echo begun; sleep 100000");
    let started = server.start_build(&endless).await.unwrap();
    let (begun, has_begun) = tokio::sync::oneshot::channel();
    let mut begun = Some(begun);
    let follow = server.follow_build(&started.build, |line| {
        begun.take_if(|_| line.text == "begun").map(|begun| begun.send(()));
    });
    let cancel = async {
        has_begun.await.unwrap();
        let early = server.create(&format!("app:{}", started.build), json!({})).await.unwrap_err();
        assert_eq!(early.status(), Some(StatusCode::NOT_FOUND));
        let vmms = server.vmms();
        server.cancel_build(&started.build).await.unwrap();
        eventually("its guest ends", async || !server.vmms().is_superset(&vmms)).await;
    };
    assert!(tokio::join!(follow, cancel).0.unwrap().unwrap_err().message.contains("cancelled"));

    let started = server.start_build(&endless).await.unwrap();
    server.crash();
    server.restart().await;
    let failure = server.follow_build(&started.build, |_| {}).await.unwrap().unwrap_err();
    assert!(failure.message.contains("the server stopped"), "{failure:?}");
}
