//! What the server says of its work.

use aenv_client::{AuditFilter, Client, Method};
use aenv_harness::registry::Front;
use aenv_harness::{Image, Internet, Layer, Registry, Shell};
use aenv_types::access::Role;
use aenv_types::build::{BuildRequest, Secret};
use aenv_types::pull::Credentials;
use serde_json::json;

use super::{key, post, recipe, server};
use crate::http;
use crate::replies::{AsJson, AsRows};

/// Every secret that this test chooses has it.
const MARK: &str = "hush-hush";
/// `ann:hush-hush-login`
const LOGIN: &str = "YW5uOmh1c2gtaHVzaC1sb2dpbg==";

#[tokio::test]
async fn no_secret_reaches_a_log_even_at_trace_level() {
    let (_internet, registry, front) =
        (Internet::start(), Registry::start().await, Front::start(LOGIN));
    let flags =
        ["--log-level", "trace", "--dns", Internet::RESOLVER, "--allow-registry", &front.address];
    let mut server = server(&flags).await;
    let key = key(&server, "red", Role::User).await.key;
    let (red, url) = (Client::new(server.url(), &key).unwrap(), server.url().to_owned());
    let mut told = Vec::new();

    post(&red, "/secrets", json!({"name": "token", "value": format!("{MARK}-secret")}))
        .await
        .unwrap();
    let headers = json!({"A": "${e2b.secrets.token}", "B": format!("{MARK}-header")});
    let rules = json!({"http://a.test": [{"transform": {"headers": headers}}]});
    let network = json!({"allowPublicTraffic": false, "rules": rules});
    let options = json!({"envVars": {"A": format!("{MARK}-variable")}, "network": network});
    let sandbox = red.create("tiny", options).await.unwrap();
    assert!(sandbox.sh("wget -qO- http://a.test/").await.contains("hush-hush-secret"));
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    let traffic_token = sandbox.info().await.json().unwrap()["trafficAccessToken"].take();
    let port = http()
        .get(format!("{url}/{MARK}-path?{MARK}-query"))
        .header("e2b-sandbox-id", sandbox.id());
    let port = port.header("e2b-sandbox-port", "80").header("x-api-key", &key);
    let port = port.header("e2b-traffic-access-token", traffic_token.as_str().unwrap());
    assert_eq!(port.send().await.unwrap().status(), 502);
    http().get(format!("{url}/files?path=a&signature={MARK}-signature")).send().await.unwrap();
    told.push(sandbox.request(Method::GET, "/logs", None).await.unwrap().to_string());

    let volume = post(&red, "/volumes", json!({"name": "data"})).await.unwrap();
    let (id, volume_token) =
        (volume["volumeID"].as_str().unwrap(), volume["token"].as_str().unwrap());
    let listing =
        http().get(format!("{url}/volumecontent/{id}/dir?path=/")).bearer_auth(volume_token);
    assert_eq!(listing.send().await.unwrap().status(), 200);
    let link = red.request(Method::GET, "/templates/app/files/abc", None).await.unwrap().1;
    let link = link["url"].as_str().unwrap();
    assert_eq!(http().put(link).send().await.unwrap().status(), 200);

    let layout = tempfile::tempdir().unwrap();
    registry.push(&Image::of([Layer::busybox()]).write(layout.path()), "app");
    for password in [format!("{MARK}-wrong"), format!("{MARK}-login")] {
        let dockerfile = format!(
            "FROM {}/app\nRUN --mount=type=secret,id=a cat /run/secrets/a; false",
            front.address
        );
        let request = BuildRequest {
            logins: [(front.address.clone(), Credentials { username: "ann".into(), password })]
                .into(),
            secrets: [("a".into(), Secret(format!("{MARK}-build").into()))].into(),
            ..recipe("app", &dockerfile)
        };
        let started = red.start_build(&request).await.unwrap();
        let ended = red.follow_build(&started.build, |line| told.push(line.text.clone())).await;
        told.push(format!("{:?}", ended.unwrap().unwrap_err()));
    }
    assert!(told.last().unwrap().contains("line 2"), "{told:?}");

    assert!(Client::new(&url, &format!("{MARK}-wrong-key")).unwrap().info().await.is_err());
    assert!(server.revoke_key(&key).await.is_err(), "a key was given in place of its id");
    told.push(json!(server.audit(&AuditFilter::default(), 1000).await.rows().unwrap()).to_string());
    told.push(server.metrics().await.unwrap());
    server.stop();
    let log = std::fs::read_to_string(server.dir().join("log")).unwrap();
    assert!(log.contains("DEBUG") && log.contains(sandbox.id()), "{log}");
    told.push(log);

    let (admin_key, granted) = (server.key(), front.state().tokens.clone());
    let signature = link.rsplit('=').next().unwrap();
    let secrets =
        [MARK, LOGIN, &key[4..], &admin_key[4..], sandbox.token(), volume_token, signature];
    let more = granted.iter().map(String::as_str).chain(traffic_token.as_str());
    for secret in secrets.into_iter().chain(more) {
        let leak = told.iter().flat_map(|text| text.lines()).find(|line| line.contains(secret));
        assert_eq!(leak, None, "it has {secret}");
    }
}

#[tokio::test]
async fn a_read_only_key_sees_a_sandboxs_log_without_its_command_lines() {
    let server = server(&[]).await;
    let sandbox = server.sandbox().await;
    sandbox.sh(&format!("true {MARK}")).await;
    let reader = key(&server, "default", Role::ReadOnly).await.key;
    let reader = Client::new(server.url(), &reader).unwrap();

    let path = format!("/sandboxes/{}/logs", sandbox.id());
    let log = async |client: &Client| client.request(Method::GET, &path, None).await.unwrap().1;
    let (whole, shown) = (log(&server).await.to_string(), log(&reader).await.to_string());

    assert!(whole.contains(MARK), "{whole}");
    assert!(shown.contains("restored from snapshot") && !shown.contains(MARK), "{shown}");
}
