//! Every route of the OpenAPI document, with every kind of key.

use std::collections::BTreeSet;

use aenv_client::{Client, Method};
use aenv_harness::{Registry, Server};
use aenv_types::access::Role;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};

use super::routes::{Access, KEEPING, ROUTES};
use super::{key, post, recipe, server, set_team};
use crate::http;
use crate::replies::AsJson;

const INJECTED: &str = "a-literal-credential";

/// What the team `ours` has.
struct Things {
    ids: Vec<(&'static str, String)>,
    /// What gives access to them.
    tokens: Vec<String>,
    volume_token: String,
    upload_url: String,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

async fn upload_url(client: &Client) -> String {
    text(&client.request(Method::GET, "/templates/app/files/abc", None).await.unwrap().1["url"])
}

impl Things {
    async fn make(server: &Server, ours: &Client) -> Self {
        set_team(server, "ours", KEEPING.parse().unwrap()).await;
        let rules = json!({"a.test": [{"transform": {"headers": {"A": INJECTED}}}]});
        let network = json!({"allowPublicTraffic": false, "rules": rules});
        let options = json!({"timeout": 900, "metadata": {"of": "ours"}, "network": network, "note": INJECTED});
        let sandbox = ours.create("tiny", options).await.unwrap();
        sandbox.snapshot(Some("saved")).await.unwrap();
        let snapshot = sandbox.snapshot(None).await.unwrap();
        let ended = ours.create("tiny", json!({"metadata": {"of": "ours"}})).await.unwrap();
        ended.kill().await.unwrap();
        let built = ours.start_build(&recipe("app", "FROM tiny")).await.unwrap();
        ours.follow_build(&built.build, |_| {}).await.unwrap().unwrap();
        let waiting = post(ours, "/v3/templates", json!({"name": "app"})).await.unwrap();
        let secret = post(ours, "/secrets", json!({"name": "token", "value": INJECTED})).await;
        let volume = post(ours, "/volumes", json!({"name": "data"})).await.unwrap();
        ours.request(Method::PUT, "/aenv/v1/contexts/abc", None).await.unwrap();
        let traffic_token = text(&sandbox.info().await.json().unwrap()["trafficAccessToken"]);
        Self {
            ids: vec![
                ("SANDBOX", sandbox.id().to_owned()),
                ("CHECKPOINT", sandbox.checkpoint(&Default::default()).await.unwrap().id.into()),
                ("ENDED", ended.id().to_owned()),
                ("SNAPSHOT", snapshot),
                ("TEMPLATE", built.template.into()),
                ("BUILT", built.build.into()),
                ("WAITING", text(&waiting["buildID"])),
                ("SECRET", text(&secret.unwrap()["secretID"])),
                ("VOLUME", text(&volume["volumeID"])),
                ("SPARE_KEY", key(server, "ours", Role::User).await.about.id.into()),
            ],
            tokens: vec![
                sandbox.token().to_owned(),
                traffic_token,
                text(&volume["token"]),
                INJECTED.to_owned(),
                "signature=".to_owned(),
            ],
            volume_token: text(&volume["token"]),
            upload_url: upload_url(ours).await,
        }
    }

    fn fill(&self, text: &str) -> String {
        self.ids.iter().fold(text.to_owned(), |text, (word, id)| text.replace(word, id))
    }
}

async fn documented(server: &Server) -> BTreeSet<String> {
    let document = http().get(format!("{}/openapi.json", server.url())).send().await.unwrap();
    let document: Value = document.json().await.unwrap();
    let paths = document["paths"].as_object().unwrap().iter();
    paths
        .flat_map(|(path, operations)| {
            let methods = operations.as_object().unwrap().keys();
            methods.map(move |method| format!("{} {path}", method.to_uppercase()))
        })
        .collect()
}

#[tokio::test]
async fn every_route_answers_only_the_keys_that_it_should() {
    let (server, _registry) =
        (server(&["--allow-registry", "127.0.0.1:5000"]).await, Registry::start().await);
    let known = BTreeSet::from_iter(ROUTES.iter().map(|(_, route, ..)| route.to_string()));
    let strays = Vec::from_iter(documented(&server).await.symmetric_difference(&known).cloned());
    assert!(strays.is_empty(), "routes.rs and the OpenAPI document differ in {strays:?}");

    let new_key = async |team, role| key(&server, team, role).await.key;
    let (owner, reader) =
        (new_key("ours", Role::User).await, new_key("ours", Role::ReadOnly).await);
    let (other, scraper) =
        (new_key("theirs", Role::User).await, new_key("default", Role::ReadOnly).await);
    let client = |key: &str| Client::new(server.url(), key).unwrap();
    let things = Things::make(&server, &client(&owner)).await;
    let their_volume = post(&client(&other), "/volumes", json!({"name": "data"})).await.unwrap();
    let their_url = upload_url(&client(&other)).await;
    let revoked = key(&server, "ours", Role::Admin).await;
    let revoked_url = upload_url(&client(&revoked.key)).await;
    server.revoke_key(revoked.about.id.as_str()).await.unwrap();
    let (http, admin) = (http(), server.key());

    for &(access, route, path, body) in ROUTES {
        let (method, body) = (route.split(' ').next().unwrap(), things.fill(body));
        let url = format!("{}{}", server.url(), things.fill(path));
        let send = async |url: &str, (header, value): (&str, &str)| {
            let request = http.request(method.parse().unwrap(), url).header(header, value);
            let reply = request.header("upgrade", "tcp").body(body.clone()).send().await.unwrap();
            let status = reply.status().as_u16();
            (status, String::from_utf8_lossy(&reply.bytes().await.unwrap()).into_owned())
        };
        let with_key = async |key: &str| send(&url, ("x-api-key", key)).await;
        let nothing = ("x-nothing", "");
        let refused = |who: &str, (status, said): (u16, String), wanted: u16| {
            assert_eq!(status, wanted, "{route} for {who}: {said}");
        };
        let served = |who: &str, (status, said): (u16, String)| {
            // Nothing listens or waits on those ports, that file is no snapshot, and this is no cluster.
            let as_far_as_it_goes = [
                ("/ports/", 502),
                ("/calls/", 409),
                ("/forwards", 400),
                ("/imports", 400),
                ("/nodes", 400),
            ];
            let stops = as_far_as_it_goes.iter().find(|(part, _)| route.contains(part));
            let is_served = stops.map_or(status < 300, |(_, at)| status == *at);
            assert!(is_served, "{route} for {who}: {status} {said:.300}");
            said
        };

        if access == Access::Open {
            served("anybody", send(&url, nothing).await);
            continue;
        }
        refused("no key", send(&url, nothing).await, 401);
        refused("a wrong key", with_key(&format!("e2b_{}", "0".repeat(40))).await, 401);
        refused("a revoked key", with_key(&revoked.key).await, 401);
        let forged = json!({"team": "ours", "role": "admin", "key": "a".repeat(20), "hash": ""});
        refused("a forged caller", send(&url, ("aenv-caller", &forged.to_string())).await, 401);

        match access {
            Access::Open => {}
            Access::Token | Access::Signed => {
                for key in [&reader, &other, &owner, &admin] {
                    refused("a key alone", with_key(key).await, 401);
                }
                if access == Access::Token {
                    let bearer = async |token| {
                        send(&url, ("authorization", &format!("Bearer {token}"))).await
                    };
                    refused("another's token", bearer(text(&their_volume["token"])).await, 401);
                    served("its token", bearer(things.volume_token.clone()).await);
                } else {
                    refused("a revoked key's URL", send(&revoked_url, nothing).await, 401);
                    let moved = their_url.replace("team=theirs", "team=ours");
                    refused("another team's URL", send(&moved, nothing).await, 401);
                    served("its URL", send(&things.upload_url, nothing).await);
                }
            }
            Access::Watch | Access::Admin => {
                for key in [&reader, &other, &owner] {
                    refused("a team's key", with_key(key).await, 403);
                }
                if access == Access::Watch {
                    let said = served("the operator's scraper", with_key(&scraper).await);
                    assert!(things.ids.iter().all(|(_, id)| !said.contains(id)), "{route}: {said}");
                } else {
                    refused("the operator's scraper", with_key(&scraper).await, 403);
                }
                served("an admin", with_key(&admin).await);
            }
            Access::Read | Access::List | Access::Use | Access::Make => {
                if matches!(access, Access::Read | Access::List) {
                    let said = served("a read-only key", with_key(&reader).await);
                    assert!(things.tokens.iter().all(|it| !said.contains(it)), "{route}: {said}");
                } else {
                    refused("a read-only key", with_key(&reader).await, 403);
                }
                if matches!(access, Access::Read | Access::Use) {
                    refused("another team", with_key(&other).await, 404);
                } else {
                    let said = served("another team", with_key(&other).await);
                    let ids = things.ids.iter().map(|(_, id)| id.as_str());
                    let mut ours = ids.chain(["ours", r#""present":true"#, r#""done":1"#]);
                    assert!(ours.all(|it| !said.contains(it)), "{route}: {said}");
                }
                // This shows that the refusals above were for the key, and that they changed nothing.
                served("its owner", with_key(&owner).await);
            }
        }
    }
}

/// Every row of the catalog, but for the server's own notes and the disks that it caches for diffs.
async fn rows(server: &Server) -> BTreeSet<String> {
    const OWN: &str =
        "audit generations holds results sandbox_journals snapshots stored_bytes turns";
    let url = format!("sqlite://{}/private/catalog.db?mode=ro", server.dir().display());
    let mut catalog = SqliteConnection::connect(&url).await.unwrap();
    let selections =
        "SELECT t.name, 'SELECT ' || group_concat('quote(\"' || c.name || '\")', ' || ')
        || ' FROM ' || t.name FROM sqlite_master t, pragma_table_info(t.name) c
        WHERE t.type = 'table' GROUP BY t.name";
    let tables: Vec<(String, String)> =
        sqlx::query_as(selections).fetch_all(&mut catalog).await.unwrap();
    let mut rows = BTreeSet::new();
    for (table, selection) in
        tables.iter().filter(|(table, _)| OWN.split(' ').all(|own| own != table))
    {
        let found: Vec<String> =
            sqlx::query_scalar(AssertSqlSafe(&**selection)).fetch_all(&mut catalog).await.unwrap();
        rows.extend(found.iter().map(|row| format!("{table}: {row}")));
    }
    rows
}

#[tokio::test]
async fn no_safe_method_on_any_route_changes_anything() {
    let server = server(&[]).await;
    let owner = key(&server, "ours", Role::Admin).await.key;
    let ours = Client::new(server.url(), &owner).unwrap();
    let things = Things::make(&server, &ours).await;
    // A paused sandbox shows more, since nothing may resume it or move its deadline either.
    post(&ours, &things.fill("/sandboxes/SANDBOX/pause"), json!({})).await.unwrap();
    let synced = things.fill("/aenv/v1/sandboxes/SANDBOX/level?wait=synced");
    ours.request(Method::GET, &synced, None).await.unwrap();

    let (http, before) = (http(), rows(&server).await);
    assert!(before.iter().any(|row| row.starts_with("sandboxes: ")));
    for (_, _, path, body) in ROUTES {
        for method in [Method::GET, Method::HEAD, Method::OPTIONS] {
            let url = format!("{}{}", server.url(), things.fill(path));
            let request = http.request(method.clone(), url).header("x-api-key", &owner);
            let request = request.bearer_auth(&things.volume_token).body(things.fill(body));
            request.send().await.unwrap().bytes().await.unwrap();
            let after = rows(&server).await;
            let changed = Vec::from_iter(before.symmetric_difference(&after));
            assert!(changed.is_empty(), "{method} {path} changed {changed:#?}");
        }
    }
}
