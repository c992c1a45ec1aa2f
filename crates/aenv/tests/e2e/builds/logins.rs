//! Images of a private registry.

use aenv_client::Method;
use aenv_harness::Seed;
use aenv_harness::registry::Front;
use serde_json::json;

use super::{outcome, server_with_hub, write};

#[tokio::test]
async fn both_kinds_of_build_log_in_to_a_registry() {
    // `ann:s3cret`
    const LOGIN: &str = "YW5uOnMzY3JldA==";
    let (server, _hub) = server_with_hub(Seed::Tiny).await;
    let (front, context) = (Front::start(LOGIN), tempfile::tempdir().unwrap());
    let image = format!("{}/library/busybox", front.address);

    write(context.path(), &[("Dockerfile", &format!("FROM {image}"))]);
    let build =
        || outcome(server.cli().args(["build", "--lazy", "--name=app"]).arg(context.path()));
    let (succeeded, _, notes) = build();
    assert!(!succeeded && notes.contains("line 1:"), "{notes}");
    let config = json!({"auths": {&front.address: {"auth": LOGIN}}}).to_string();
    write(server.dir(), &[("docker/config.json", &config)]);
    assert_eq!(build().1, "app\n");

    for (password, is_right) in [("wrong", false), ("s3cret", true)] {
        let name = json!({"name": "other", "cpuCount": 1});
        let (_, new) = server.request(Method::POST, "/v3/templates", Some(&name)).await.unwrap();
        let id = new["buildID"].as_str().unwrap();
        let login = json!({"type": "registry", "username": "ann", "password": password});
        // A step that fails ends the build before the template's boot.
        let steps = [json!({"type": "RUN", "args": ["exit 1"]})];
        let steps = json!({"fromImage": image, "fromImageRegistry": login, "steps": steps});
        let path = format!("/v2/templates/other/builds/{id}");
        server.request(Method::POST, &path, Some(&steps)).await.unwrap();
        let id = id.parse().unwrap();
        let ended = server.follow_build(&id, |line| assert!(!line.text.contains(password))).await;
        assert_eq!(ended.unwrap().unwrap_err().step.unwrap(), if is_right { "1" } else { "base" });
    }
}
