use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::client::{Guest, Outcome, assert_fault, encode, sh};

const WHO: &str = "echo $(id -u) $(id -G) ${USER-none}";

async fn run_as(guest: &Guest, user: &str, script: &str) -> Outcome {
    let authorization = format!("Basic {}", encode(&format!("{user}:")));
    guest.start(sh(script), &[("authorization", &authorization)]).await.finish().await
}

#[tokio::test]
async fn the_default_user_takes_every_form_that_docker_allows() {
    let guest = Guest::new().await;
    for (user, expected) in [
        (json!(null), "0 0 root\n"),
        (json!("ada"), "1500 1600 1700 ada\n"),
        (json!("1500"), "1500 1600 1700 ada\n"),
        (json!("ada:other"), "1500 1800 ada\n"),
        (json!("4000"), "4000 0 none\n"),
        (json!("4000:4001"), "4000 4001 none\n"),
    ] {
        guest.init(json!({"user": user})).await;
        assert_eq!(guest.run(WHO).await.stdout, expected);
    }
    guest.init(json!({"user": "ghost"})).await;
    assert_fault(&guest.run(WHO).await.error, "unauthenticated", "default user 'ghost'");
}

#[tokio::test]
async fn a_request_names_its_user_and_only_e2bs_default_may_be_missing() {
    let guest = Guest::new().await;
    assert_eq!(run_as(&guest, "root", WHO).await.stdout, "0 0 root\n");
    assert_eq!(run_as(&guest, "4000:4001", WHO).await.stdout, "4000 4001 none\n");
    assert_eq!(run_as(&guest, "user", WHO).await.stdout, "1500 1600 1700 ada\n");
    for unknown in ["ghost", "ada:ghosts", "4294967295"] {
        assert_fault(&run_as(&guest, unknown, WHO).await.error, "unauthenticated", unknown);
    }
}

#[tokio::test]
async fn the_requests_variables_beat_the_defaults_which_beat_the_built_in_ones() {
    let guest = Guest::new().await;
    guest.init(json!({"env": {"HOME": "/image", "A": "image", "B": "image"}})).await;
    let mut request = sh("echo $E2B_SANDBOX $HOME $A $B");
    request["process"]["envs"] = json!({"B": "request"});
    let outcome = guest.start(request, &[]).await.finish().await;
    assert_eq!(outcome.stdout, "true /image image request\n");
}

#[tokio::test]
async fn a_program_is_looked_up_in_the_requests_path() {
    let guest = Guest::new().await;
    guest.run("mkdir bin; ln -s /bin/echo bin/greet").await;
    let process = json!({"cmd": "greet", "args": ["hi"], "envs": {"PATH": guest.home("bin")}});
    assert_eq!(guest.start(json!({"process": process}), &[]).await.finish().await.stdout, "hi\n");
}

#[tokio::test]
async fn the_workdir_is_made_and_is_the_empty_path_while_relative_paths_start_at_home() {
    let guest = Guest::new().await;
    let workdir = guest.path("srv/app");
    guest.init(json!({"workdir": workdir})).await;
    assert_eq!(workdir.metadata().unwrap().uid(), 1500);
    assert_eq!(guest.run("pwd").await.stdout.trim(), workdir.to_str().unwrap());
    let path = async |path| guest.filesystem("Stat", json!({"path": path})).await;
    assert_eq!(path("").await["entry"]["path"], json!(workdir));
    assert_eq!(path("~").await["entry"]["path"], json!(guest.home("")));
    assert_eq!(path("./x/../../etc").await["entry"]["path"], json!(guest.path("etc")));
    assert_fault(&path("~root/x").await, "invalid_argument", "another user's home");
}

#[tokio::test]
async fn a_user_whose_home_is_missing_starts_in_the_root_directory() {
    let guest = Guest::new().await;
    std::fs::remove_dir(guest.home("")).unwrap();
    assert_eq!(guest.run("pwd").await.stdout, "/\n");
}
