//! What a full server does with more creates.

use aenv_client::{Client, StatusCode};
use aenv_harness::{Seed, Server, eventually};
use futures_util::future::join_all;
use serde_json::json;

#[tokio::test]
async fn a_burst_beyond_the_memory_that_is_free_is_refused_in_words_that_clients_wait_on() {
    let server =
        Server::with(Seed::Tiny, &["--memory-limit", "256", "--admission-wait", "1"]).await;
    let create = || {
        let request = crate::http().post(format!("{}/sandboxes", server.url()));
        request.header("x-api-key", server.key()).json(&json!({"templateID": "tiny"})).send()
    };
    let replies = join_all([(); 12].map(|()| create())).await.into_iter().map(Result::unwrap);

    let refusals: Vec<_> = replies.filter(|reply| reply.status() != StatusCode::CREATED).collect();
    assert!((1..12).contains(&refusals.len()));
    for refusal in refusals {
        assert_eq!(refusal.status(), StatusCode::TOO_MANY_REQUESTS);
        assert_eq!(refusal.headers()["retry-after"], "1");
        assert!(refusal.text().await.unwrap().contains("maximum number of concurrent sandboxes"));
    }
}

#[tokio::test]
async fn a_team_that_comes_late_gets_room_before_the_rest_of_anothers_burst() {
    let flags = ["--memory-limit", "256", "--pool-memory", "0", "--admission-wait", "100"];
    let server = Server::with(Seed::Tiny, &flags).await;
    server.share_template("tiny", true).await.unwrap();
    let team = "late".parse().unwrap();
    server.set_team(&team, &Default::default()).await.unwrap();
    let create = |client: Client| {
        tokio::spawn(async move { client.create("tiny", json!({"timeout": 600})).await })
    };
    let all_run_or_wait = async |count| {
        let status = server.node_status().await.unwrap();
        status.guests.len() + status.waiting == count
    };
    let _burst = [(); 16].map(|()| create(server.clone()));
    eventually("the host is full", async || all_run_or_wait(16).await).await;
    let late = create(server.clone().within(team));
    eventually("the other team waits too", async || all_run_or_wait(17).await).await;

    for guest in server.node_status().await.unwrap().guests {
        // A guest is listed a moment before its sandbox is.
        let id = guest.sandbox.as_str();
        eventually("it has started", async || server.described(id).await.is_ok()).await;
        server.sandbox_named(id).await.kill().await.unwrap();
    }

    late.await.unwrap().unwrap();
    assert!(server.node_status().await.unwrap().waiting > 0);
}
