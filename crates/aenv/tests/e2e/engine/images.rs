//! Pulling, building, naming and committing images.

use std::fs;

use aenv_harness::{Seed, Server, Shell};

use super::Engine;
use crate::builds::{Hub, MIRROR};

#[tokio::test]
async fn images_are_pulled_built_named_committed_and_removed() {
    let (server, _hub) = (Server::with(Seed::Tiny, &MIRROR).await, Hub::start().await);
    let engine = Engine::start(&server);
    assert_eq!(engine.ok("run --rm busybox echo pulled"), "pulled");
    engine.ok("pull 127.0.0.1:5000/library/ubuntu:22.04");
    engine.refuses("run --rm 127.0.0.1:5000/absent true", "No such image");

    let context = engine.dir.path().join("context");
    fs::create_dir(&context).unwrap();
    let dockerfile = r#"FROM busybox
        ARG WORD
        ENV GREETING=hello
        WORKDIR /app
        COPY . .
        RUN echo $WORD > word
        ENTRYPOINT ["sh", "-c", "echo started >> /starts; echo $GREETING $(cat word) $0 $(ls -A) $(cat /starts)"]
        CMD ["usual"]"#;
    for (name, text) in [
        ("Dockerfile", dockerfile),
        (".dockerignore", "*ocker*\nsecret"),
        ("secret", ""),
        ("kept", ""),
    ] {
        fs::write(context.join(name), text).unwrap();
    }
    let name = "team/app:Upper.Case";
    assert!(
        engine
            .ok(&format!("build --build-arg WORD=built -t {name} -t app context"))
            .contains("Successfully tagged")
    );
    assert_eq!(engine.ok(&format!("run --rm {name}")), "hello built usual kept word started");
    assert_eq!(engine.ok("run --rm app other"), "hello built other kept word started");
    assert_eq!(engine.inspect("app", ".Id"), engine.inspect(name, ".Id"));
    assert_eq!(crate::builds::sandbox(&server, "app").await.sh("cat word").await, "built");

    // A build finds a local image by Docker's name for it, and inherits its entrypoint.
    let (code, id, _) =
        engine.with_input("build -q -", format!("FROM {name}\nCMD [\"derived\"]").as_bytes());
    assert!(code == 0 && id.starts_with("sha256:"), "{id}");
    assert_eq!(engine.ok(&format!("run --rm {id}")), "hello built derived kept word started");
    let failed = engine.with_input("build -", b"FROM busybox\nRUN echo the cause; exit 3");
    assert!(
        failed.0 != 0 && failed.1.contains("the cause") && failed.2.contains("line 2"),
        "{failed:?}"
    );

    engine.ok("run -d --name box -e EXTRA=set --entrypoint sleep app 600");
    engine.ok("exec box sh -c 'echo changed > word'");
    engine.ok(
        r#"commit -c 'ENTRYPOINT []' -c 'CMD echo $EXTRA $(cat word)' box example.test/saved:1"#,
    );
    assert_eq!(engine.ok("run --rm example.test/saved:1"), "set changed");
    assert_eq!(engine.ok("exec box cat word"), "changed");

    engine.ok("tag example.test/saved:1 busybox:other");
    engine.ok(&format!("rmi example.test/saved:1 busybox {name} {id}"));
    assert_eq!(engine.ok("run --rm busybox:other"), "set changed");
    let listed = engine.ok("images --format {{.Repository}}:{{.Tag}}");
    let mut listed = Vec::from_iter(listed.lines());
    listed.sort_unstable();
    assert_eq!(
        listed,
        ["127.0.0.1:5000/library/ubuntu:22.04", "app:latest", "busybox:other", "tiny:latest"]
    );
    assert!(server.snapshots(None).await.unwrap().is_empty());
}
