//! The operator's package mirrors.

mod cache;

use aenv_client::Method;
use aenv_harness::{Internet, Seed, Server, Shell};
use aenv_types::history::RefusedKind;
use serde_json::json;

use crate::builds::{build, request, sandbox};

const OURS: &str = "cat /etc/xdg/pip/pip.conf /etc/npmrc /usr/local/share/ca-certificates/aenv.crt";

#[tokio::test]
async fn a_build_has_them_in_its_steps_and_in_none_of_its_layers() {
    let internet = Internet::start();
    let authority = format!("--mirror-ca={}", internet.authority().as_ref().display());
    let flags =
        ["--python-index=http://10.99.0.5/simple", "--npm-registry=http://10.99.0.5", &authority];
    let server = Server::with(Seed::Tiny, &flags).await;
    let dockerfile = format!(
        "FROM tiny
        RUN {OURS} > /seen && wget -qO- $NPM_CONFIG_REGISTRY >> /seen
        RUN --network=none ! wget -qO- http://10.99.0.5/"
    );
    build(&server, &request("app", &dockerfile)).await.0.unwrap();

    let drives = json!([{"template": "app", "path": "/app"}]);
    let looker = server.sandbox_with(json!({"drives": drives})).await;
    let seen = looker.sh("cat /app/seen").await;
    for words in ["index-url = http://10.99.0.5/simple", "BEGIN CERTIFICATE", "Host: 10.99.0.5"] {
        assert!(seen.contains(words), "{seen}");
    }
    assert_eq!(
        looker.sh("cd /app; ls etc | grep -E 'ssl|xdg|uv|npm'; find . -name '*.crt'").await,
        ""
    );
    sandbox(&server, "app").await.sh(OURS).await;
}

#[tokio::test]
async fn they_are_reached_with_the_internet_off_and_one_that_is_down_is_named() {
    let internet = Internet::start();
    let authority = format!("--mirror-ca={}", internet.authority().as_ref().display());
    let flags = [
        "--python-index=https://198.51.100.7/simple",
        "--apt-proxy=http://down.test:3142",
        &authority,
    ];
    let server = Server::with(Seed::Base, &flags).await;
    let sandbox = server.sandbox_with(json!({"allow_internet_access": false})).await;
    let fetch = "sudo curl -fsS https://198.51.100.7/simple/";

    assert!(sandbox.sh(fetch).await.contains("Host: 198.51.100.7"));
    sandbox.sh("! curl -s http://198.51.100.7/ && ! curl -s http://169.254.0.22:3129/").await;
    let said = sandbox.sh("sudo apt-get update -o Acquire::Retries=0 2>&1 || true").await;
    assert!(said.contains("aenv cannot reach the package mirror http://down.test:3142/"), "{said}");
    let refused = server.history(sandbox.id()).await.unwrap().history.refused;
    assert!(refused.iter().any(|it| it.kind == RefusedKind::Mirror && it.to.contains("down.test")));

    let sealed = json!({"allow_internet_access": false, "allowMirrors": false});
    sandbox.request(Method::PUT, "/network", Some(&sealed)).await.unwrap();
    sandbox.sh(&format!("! {fetch} -k && ! getent hosts down.test && ! ls /etc/xdg/pip")).await;
    assert_eq!(internet.queries(), "");
}
