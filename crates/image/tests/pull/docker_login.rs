//! Docker's credentials file, read in a child process for the sake of its environment.

use std::{env, fs};

use aenv_image::docker_credentials;
use serde_json::{Value, json};

use crate::fixture::sh;

fn login(config: &Value, registry: &str) -> String {
    const HELPER: &str = r#"#!/bin/sh
        case $1:$(cat) in
            get:https://index.docker.io/v1/) echo '{"Username":"hub","Secret":"kept"}' ;;
            get:locked.test) echo the keyring is locked; exit 1 ;;
            *) echo credentials not found in native keychain; exit 1 ;;
        esac"#;
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    fs::write(dir.path().join("docker-credential-test"), HELPER).unwrap();
    // A copy made by a child is open in no other thread's fork.
    let script = r#"mkdir "$1/bin"; install "$1/docker-credential-test" "$1/bin"
        DOCKER_CONFIG=$1 PATH=$1/bin:$PATH LOGIN_FOR=$2 "$3" --nocapture logins_come_from"#;
    let said = sh(script, &[&dir.path(), &registry, &env::current_exe().unwrap()]);
    said.split('|').nth(1).unwrap().to_owned()
}

#[test]
fn logins_come_from_the_file_or_from_its_helpers() {
    if let Ok(registry) = env::var("LOGIN_FOR") {
        return match docker_credentials(&registry) {
            Ok(Some(login)) => println!("|{} {}|", login.username, login.password),
            Ok(None) => println!("|none|"),
            Err(error) => println!("|{}|", aenv_types::causes(&error)),
        };
    }
    let mut config = json!({ "auths": {
        "https://index.docker.io/v1/": { "auth": "aHViOmE6Yg==" },
        "https://a.test:5000/v2/": { "username": "me", "password": "pw" },
        "token.test": { "auth": "bWU6", "identitytoken": "refresh" },
        "broken.test": { "auth": "???" },
    }});
    assert_eq!(login(&config, "docker.io"), "hub a:b");
    assert_eq!(login(&config, "a.test:5000"), "me pw");
    assert_eq!(login(&config, "a.test"), "none");
    assert_eq!(login(&config, "token.test"), "<token> refresh");
    assert!(login(&config, "broken.test").contains("base64"));

    config["credsStore"] = "test".into();
    config["credHelpers"] = json!({ "b.test": "absent" });
    assert_eq!(login(&config, "docker.io"), "hub kept");
    assert_eq!(login(&config, "a.test:5000"), "me pw");
    assert!(login(&config, "locked.test").ends_with("the keyring is locked"));
    assert!(login(&config, "b.test").contains("`docker-credential-absent` failed"));
    assert!(!login(&json!({ "auths": "secret" }), "a.test").contains("secret"));
}
