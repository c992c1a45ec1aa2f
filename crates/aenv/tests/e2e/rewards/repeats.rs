//! A request that is sent again under its idempotency key acts once.

use aenv_client::{Method, StatusCode};
use aenv_harness::{Server, Shell};
use serde_json::{Value, json};
use sqlx::{Connection, SqliteConnection};

async fn send(server: &Server, method: Method, path: &str, body: Value) -> (StatusCode, Value) {
    let request = crate::http().request(method, format!("{}{path}", server.url()));
    let request = request.header("x-api-key", server.key()).header("idempotency-key", "once");
    let reply = request.json(&body).send().await.unwrap();
    (reply.status(), reply.json().await.unwrap_or_default())
}

#[tokio::test]
async fn a_repeat_gets_the_first_reply_also_if_the_server_died_before_it_stored_that() {
    let mut server = Server::start().await;
    let sandbox = server.sandbox().await;
    let own = format!("/aenv/v1/sandboxes/{}", sandbox.id());
    let twice = async |server: &Server, method: Method, path: &str, body: Value| {
        let send = || send(server, method.clone(), path, body.clone());
        let (first, second) = tokio::join!(send(), send());
        assert!(first.0.is_success() && first == second && first == send().await, "{first:?}");
        first.1
    };

    let checkpoint = twice(&server, Method::POST, &format!("{own}/checkpoints"), json!({})).await;
    let id = checkpoint["checkpointID"].as_str().unwrap();
    let (fork, count) = (format!("/aenv/v1/checkpoints/{id}/fork"), json!({"count": 2}));
    let children = twice(&server, Method::POST, &fork, count.clone()).await;
    let (rollback, to) = (format!("{own}/rollback"), json!({"checkpointID": id}));
    twice(&server, Method::POST, &rollback, to.clone()).await;
    sandbox.sh("touch /later").await;
    send(&server, Method::POST, &rollback, to).await;
    sandbox.sh("test -e /later").await;
    let new_key = json!({"team": "default", "role": "user"});
    let key = twice(&server, Method::POST, "/aenv/v1/keys", new_key).await;

    server.crash();
    let file = server.dir().join("private/catalog.db");
    let mut catalog = SqliteConnection::connect(&format!("sqlite://{}", file.display())).await;
    let stored: Vec<String> = sqlx::query_scalar("DELETE FROM replies RETURNING reply")
        .fetch_all(catalog.as_mut().unwrap())
        .await
        .unwrap();
    let decoded = |reply| base64::Engine::decode(&base64::prelude::BASE64_STANDARD, reply).unwrap();
    let secret = key["key"].as_str().unwrap();
    assert!(stored.iter().all(|it| !String::from_utf8_lossy(&decoded(it)).contains(secret)));
    assert_eq!(stored.len(), 4);
    server.restart().await;

    assert_eq!(
        twice(&server, Method::POST, &format!("{own}/checkpoints"), json!({})).await,
        checkpoint
    );
    assert_eq!(twice(&server, Method::POST, &fork, count).await, children);
    assert_eq!(server.sandboxes(&Default::default()).await.unwrap().len(), 3);
    let path = format!("/aenv/v1/checkpoints/{id}");
    assert_eq!(twice(&server, Method::DELETE, &path, json!({})).await["checkpoints"], 1);

    let (status, refusal) = send(&server, Method::GET, &path, json!({})).await;
    assert_eq!(status, StatusCode::NOT_FOUND);
    assert_eq!((&refusal["fault"], &refusal["outcome"]), (&json!("caller"), &json!("not_done")));
    assert_eq!(crate::metric(&server, r#"aenv_failures_total{fault="caller"}"#).await, 1.0);
}
