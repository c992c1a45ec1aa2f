//! Names, shared templates, and what builds and sandboxes can borrow.

use aenv_client::{Client, Method};
use aenv_harness::Shell;
use aenv_types::build::{BuildRequest, Secret};
use aenv_types::storage::Expiry;
use serde_json::{Value, json};

use super::{assert_refused, build, key, post, recipe, server, user};
use crate::http;

async fn id_of(client: &Client, name: &str) -> Value {
    let path = format!("/templates/aliases/{}", name.replace('/', "%2F"));
    client.request(Method::GET, &path, None).await.unwrap().1["templateID"].take()
}

#[tokio::test]
async fn a_shared_template_is_changed_by_no_team_and_a_name_is_each_teams_own() {
    let server = server(&[]).await;
    let (red, colleague) = (user(&server, "red").await, user(&server, "default").await);
    let shared = id_of(&server, "tiny").await;

    for client in [&red, &colleague] {
        assert_refused(client.delete_template("tiny").await, 403, "shared");
        assert_refused(client.set_expiry("tiny", Expiry::AfterSeconds(1)).await, 403, "shared");
        assert_refused(client.share_template("tiny", false).await, 403, "admin");
        let tags = json!({"target": "tiny", "tags": ["v2"]});
        assert_refused(post(client, "/templates/tags", tags).await, 403, "shared");
        let tags = json!({"name": "tiny", "tags": ["default"]});
        assert_refused(
            client.request(Method::DELETE, "/templates/tags", Some(&tags)).await,
            403,
            "shared",
        );
    }
    assert_refused(colleague.start_build(&recipe("tiny", "FROM scratch")).await, 403, "shared");
    assert_refused(
        red.start_build(&recipe("default/tiny", "FROM scratch")).await,
        400,
        "team `red`",
    );

    build(&red, &recipe("tiny", "FROM tiny")).await.unwrap();
    assert_ne!(id_of(&red, "tiny").await, shared);
    assert_eq!(id_of(&red, "default/tiny").await, shared);
    assert_eq!(id_of(&colleague, "tiny").await, shared);
    assert_refused(red.share_template("tiny", true).await, 403, "admin");
    let as_red = Client::clone(&server).within("red".parse().unwrap());
    assert_refused(as_red.share_template("tiny", true).await, 409, "that name is shared");
    red.delete_template("tiny").await.unwrap();
    assert_eq!(id_of(&red, "tiny").await, shared);

    server.share_template("tiny", false).await.unwrap();
    assert_refused(red.create(shared.as_str().unwrap(), json!({})).await, 404, "does not exist");
}

#[tokio::test]
async fn a_request_cannot_borrow_what_is_another_teams() {
    let server = server(&[]).await;
    let (red, blue) = (user(&server, "red").await, user(&server, "blue").await);
    post(&red, "/secrets", json!({"name": "token", "value": "v"})).await.unwrap();
    post(&red, "/volumes", json!({"name": "data"})).await.unwrap();
    build(&red, &recipe("app", "FROM tiny")).await.unwrap();
    let app = id_of(&red, "app").await;

    let rules = json!({"a.test": [{"transform": {"headers": {"A": "${e2b.secrets.token}"}}}]});
    for (options, status) in [
        (json!({"network": {"rules": rules}}), 400),
        (json!({"volumeMounts": [{"name": "data", "path": "/data"}]}), 400),
        (json!({"drives": [{"template": app, "path": "/app"}]}), 404),
    ] {
        assert_refused(blue.create("tiny", options).await, status, "does not exist");
    }
    let hint = blue.create("apq", json!({})).await.unwrap_err();
    assert!(!hint.hint().unwrap().contains("app"), "{hint:?}");
    let new = post(&blue, "/v3/templates", json!({"name": "copy"})).await.unwrap();
    let id = new["buildID"].as_str().unwrap();
    post(&blue, &format!("/v2/templates/copy/builds/{id}"), json!({"fromTemplate": app}))
        .await
        .unwrap();
    let ended = blue.follow_build(&id.parse().unwrap(), |_| {}).await.unwrap();
    assert!(ended.unwrap_err().message.contains("does not exist"));

    let mut ids = Vec::new();
    for team in ["red", "red", "blue"] {
        let key = key(&server, team, Default::default()).await.key;
        let create = http().post(format!("{}/v2/sandboxes", server.url())).header("x-api-key", key);
        let create = create.header("idempotency-key", "same").json(&json!({"templateID": "tiny"}));
        ids.push(create.send().await.unwrap().json::<Value>().await.unwrap()["sandboxID"].take());
    }
    assert!(ids[0] == ids[1] && ids[1] != ids[2] && ids[2].is_string(), "{ids:?}");
}

#[tokio::test]
async fn teams_share_no_step_and_no_cache_mount() {
    // A secret's value is in no step's key, so a shared step would hand it over.
    const DOCKERFILE: &str = "FROM tiny
        RUN --mount=type=secret,id=word --mount=type=cache,target=/cache \\
            cat /run/secrets/word >> /cache/words && cp /cache/words /words";
    let server = server(&[]).await;
    let (red, blue) = (user(&server, "red").await, user(&server, "blue").await);
    let steps_run = async |client, word: &str| {
        let secrets = [("word".to_owned(), Secret(word.into()))].into();
        let request = BuildRequest { secrets, ..recipe("app", DOCKERFILE) };
        build(client, &request).await.unwrap().steps_run
    };

    assert_eq!([steps_run(&red, "red").await, steps_run(&red, "red").await], [1, 0]);
    assert_eq!(steps_run(&blue, "blue").await, 1);
    let drive = json!({"template": "app", "path": "/app"});
    let sandbox = blue.create("tiny", json!({"drives": [drive]})).await.unwrap();
    assert_eq!(sandbox.sh("cat /app/words").await, "blue");
}
