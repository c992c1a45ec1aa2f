//! What a team may have, and how often it may ask.

use aenv_client::{Method, Sandbox};
use aenv_harness::output_of;
use futures_util::future::join_all;
use serde_json::json;

use super::{assert_refused, build, post, recipe, server, set_team, user};

/// Harbor waits for room only on a 429 with these words.
const WAIT: &str = "maximum number of concurrent";

#[tokio::test]
async fn creates_forks_and_resumes_that_race_never_pass_a_quota() {
    let mut server = server(&[]).await;
    let (red, blue) = (user(&server, "red").await, user(&server, "blue").await);
    output_of(server.cli().args(["team", "set", "red", "--sandboxes", "2", "--memory", "1024"]));
    let create = || red.create("tiny", json!({"timeout": 900}));

    let (made, refused): (Vec<_>, Vec<_>) =
        join_all((0..8).map(|_| create())).await.into_iter().partition(Result::is_ok);
    refused.into_iter().for_each(|refused| assert_refused(refused, 429, WAIT));
    let mut all: Vec<Sandbox> = made.into_iter().flatten().collect();
    assert_eq!(all.len(), 2);
    blue.create("tiny", json!({})).await.unwrap().kill().await.unwrap();

    all[0].pause().await.unwrap();
    let children = all[1].fork_for(3, Some(900)).await.unwrap();
    all.extend(children.into_iter().flatten());
    assert_eq!(all.len(), 3);
    assert_refused(all[0].resume().await, 429, WAIT);

    join_all(all[1..].iter().map(Sandbox::pause)).await.into_iter().for_each(Result::unwrap);
    let resumed = join_all(all.iter().map(Sandbox::resume)).await;
    assert_eq!(resumed.iter().flatten().count(), 2);

    // A quota that is lowered takes nothing away, not even across a restart.
    output_of(server.cli().args(["team", "set", "red", "--sandboxes", "none", "--cpus", "1"]));
    server.stop();
    server.restart().await;
    for (sandbox, _) in all.iter().zip(&resumed).filter(|(_, resumed)| resumed.is_ok()) {
        sandbox.run("true").await.unwrap();
    }
    assert_refused(create().await, 429, "concurrent vCPUs");
    // No wait would help this one.
    set_team(&server, "red", json!({"quota": {"memory_mib": 128}})).await;
    assert_refused(create().await, 403, "128 MiB of memory at most");
    set_team(&server, "red", json!({"quota": {"total_sandboxes": 3}})).await;
    assert_refused(create().await, 429, WAIT);
}

#[tokio::test]
async fn what_a_team_keeps_and_how_fast_it_asks_are_bounded() {
    let server = server(&[]).await;
    let (red, blue) = (user(&server, "red").await, user(&server, "blue").await);
    let quota = json!({"templates": 1, "volumes": 1, "secrets": 1});
    set_team(&server, "red", json!({"quota": quota})).await;

    for path in ["/volumes", "/secrets"] {
        let add = |n| {
            let mut body = json!({"name": format!("n{n}")});
            if path == "/secrets" {
                body["value"] = json!("v");
            }
            post(&red, path, body)
        };
        assert_eq!(join_all((0..4).map(add)).await.iter().flatten().count(), 1);
        assert_refused(add(9).await, 403, "at most");
    }
    build(&red, &recipe("app", "FROM tiny")).await.unwrap();
    build(&red, &recipe("app", "FROM tiny\nENV AGAIN=1")).await.unwrap();
    assert_refused(red.start_build(&recipe("more", "FROM tiny")).await, 403, "1 templates");
    let tagged = build(&red, &recipe("app:v2", "FROM tiny")).await.unwrap_err();
    assert!(tagged.message.contains("1 templates"), "{tagged:?}");

    set_team(&server, "red", json!({"quota": {"builds": 0}, "requests_per_second": 1})).await;
    assert_refused(red.start_build(&recipe("app", "FROM tiny")).await, 429, WAIT);
    let ask = |client| aenv_client::Client::request(client, Method::GET, "/volumes", None);
    let answers = join_all((0..40).map(|_| ask(&red))).await;
    let refused = Vec::from_iter(answers.into_iter().filter_map(Result::err));
    assert!(refused.len() >= 20, "{refused:?}");
    assert!(refused.iter().all(|error| error.error_code() == Some("rate_limited")));
    assert!(join_all((0..40).map(|_| ask(&blue))).await.iter().all(Result::is_ok));
}
