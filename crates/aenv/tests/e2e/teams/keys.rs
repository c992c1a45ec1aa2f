//! Keys and the audit log, through the commands.

use std::fs;

use aenv_client::{AuditFilter, Client};
use aenv_harness::{Server, output_of};
use serde_json::{Value, json};

use super::{assert_refused, post, server, user};
use crate::replies::{AsJson, AsRows};

fn run(server: &Server, line: &str) -> String {
    output_of(server.cli().args(line.split(' '))).trim().to_owned()
}

fn listed(server: &Server, line: &str) -> Vec<Value> {
    serde_json::from_str(&run(server, line)).unwrap()
}

#[tokio::test]
async fn a_key_works_until_it_is_revoked_and_the_audit_log_tells_its_story() {
    let mut server = server(&[]).await;
    let key = run(&server, "key create --team red --name trainer");
    let [about] = &listed(&server, "key list --team red")[..] else { panic!() };
    assert_eq!((&about["role"], &about["name"]), (&json!("user"), &json!("trainer")));
    let (id, red) = (about["id"].as_str().unwrap(), Client::new(server.url(), &key).unwrap());

    let volume = post(&red, "/volumes", json!({"name": "data"})).await.unwrap();
    red.templates().await.rows().unwrap();
    assert_refused(red.keys(None).await, 403, "admin");
    assert_refused(red.clone().within(Default::default()).templates().await.rows(), 403, "admin");
    let as_admin = output_of(server.cli().env("AENV_TEAM", "red").args(["team", "show"]));
    assert_eq!(serde_json::from_str::<Value>(&as_admin).unwrap()["usage"]["volumes"], 1);

    server.stop();
    server.restart().await;
    red.templates().await.rows().unwrap();
    run(&server, &format!("key revoke {id}"));
    assert_refused(red.templates().await.rows(), 401, "revoked");
    // What was acknowledged outlasts a crash.
    server.audit(&AuditFilter::default(), 1).await.rows().unwrap();
    server.crash();
    server.restart().await;
    assert_refused(red.templates().await.rows(), 401, "revoked");

    let story = listed(&server, &format!("audit --key {id} --since 1h"));
    let told =
        story.iter().rev().map(|it| format!("{} {} {}", it["method"], it["path"], it["status"]));
    assert_eq!(
        Vec::from_iter(told.map(|line| line.replace('"', ""))),
        [
            "POST /volumes 201",
            "GET /aenv/v1/keys 403",
            "GET /templates 403",
            "GET /templates 401",
            "GET /templates 401"
        ]
    );
    assert_eq!(
        (&story[4]["object"], &story[4]["from"]),
        (&volume["volumeID"], &json!("127.0.0.1"))
    );

    for file in ["catalog.db", "catalog.db-wal"] {
        let bytes = fs::read(server.dir().join("private").join(file)).unwrap_or_default();
        let stored = String::from_utf8_lossy(&bytes);
        assert!(!stored.contains(&key[4..]) && !stored.contains(&server.key()[4..]));
    }
}

#[tokio::test]
async fn the_first_key_can_come_from_a_file_and_be_revoked_by_another_admin() {
    let mut server = server(&[]).await;
    let (file, key) = (server.dir().join("given"), "a-key-of-the-operator's-own");
    fs::write(&file, format!("{key}\n")).unwrap();
    server.stop();
    server.restart_with(&["--admin-key-file", file.to_str().unwrap()]).await;
    assert_refused(server.info().await.json(), 401, "wrong");

    let first = Client::new(server.url(), key).unwrap();
    let id = first.keys(None).await.unwrap()[0].id.to_string();
    assert_refused(first.revoke_key(&id).await, 409, "itself");
    let second = post(&first, "/aenv/v1/keys", json!({"team": "default", "role": "admin"})).await;
    let second = Client::new(server.url(), second.unwrap()["key"].as_str().unwrap()).unwrap();
    second.revoke_key(&id).await.unwrap();
    assert_refused(first.info().await.json(), 401, "revoked");
}

#[tokio::test]
async fn no_team_and_no_stranger_can_push_anothers_entries_out_of_the_audit_log() {
    let mut server = server(&["--audit-entries", "5"]).await;
    let (quiet, loud) = (user(&server, "quiet").await, user(&server, "loud").await);
    let stranger = Client::new(server.url(), "wrong").unwrap();
    post(&quiet, "/volumes", json!({"name": "data"})).await.unwrap();
    for _ in 0..20 {
        assert!(loud.keys(None).await.is_err() && stranger.info().await.is_err());
    }
    // The log is trimmed once a minute, and at the first write after a start.
    server.stop();
    server.restart().await;
    assert!(loud.keys(None).await.is_err());

    let count = |team| listed(&server, &format!("audit --team {team}")).len();
    assert_eq!([count("quiet"), count("loud")], [1, 5]);
}
