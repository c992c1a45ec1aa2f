//! Bad input gets an error that names the cause, and leaves nothing behind.

use std::os::unix::process::CommandExt;
use std::process::Command;

use aenv_client::{Method, SandboxFilter};
use aenv_harness::{Image, Layer, Server, binary, eventually};
use serde_json::{Value, json};

use crate::http;

fn failure_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn a_create_that_cannot_be_honoured_says_why() {
    let server = Server::start().await;
    let cases = [
        (json!({"templateID": "tinny"}), 404, "does not exist"),
        (json!({"templateID": "tiny:v9"}), 404, "does not exist"),
        (json!({"cpuCount": 4096}), 400, "4096 vCPUs"),
        (json!({"memoryMB": 100_000_000}), 400, "100000000 MiB"),
        (json!({"memoryMB": 2}), 400, "2 MiB"),
        (json!({"timeout": -1}), 400, "timeout"),
        (json!({"timeout": "soon"}), 400, "timeout"),
        (json!({"timeout": 4_000_000_000_u32}), 400, "timeout"),
        (json!({"colour": "red"}), 400, "unknown field `colour`"),
        (json!({"envVars": {"A=B": "c"}}), 400, "A=B"),
        (json!({"pausedRetentionSeconds": 5}), 400, "retention"),
        (
            json!({"autoPause": true, "autoPauseMemory": false, "autoResume": {"enabled": true}}),
            400,
            "without its memory",
        ),
        (json!({"network": {"denyOut": ["example.com"]}}), 400, "example.com"),
        (json!({"network": {"allowOut": ["example.com"]}}), 400, "0.0.0.0/0"),
        (
            json!({"network": {"rules": {"a.test": [{"transform": {"headers": {"A": "${e2b.secrets.nope}"}}}]}}}),
            400,
            "nope",
        ),
        (
            json!({"network": {"egressProxy": {"address": "a.test:1080"}}}),
            400,
            "`egressProxy` is not supported",
        ),
        (json!({"mcp": {}}), 400, "`mcp` is not supported"),
        (json!({"iam": {"tokens": {}}}), 400, "`iam` is not supported"),
    ];
    for (mut body, status, cause) in cases {
        body.as_object_mut().unwrap().entry("templateID").or_insert(json!("tiny"));
        let error = server.request(Method::POST, "/v2/sandboxes", Some(&body)).await.unwrap_err();
        assert_eq!(error.status().unwrap(), status, "{body}");
        assert!(error.message().contains(cause), "{body}: {error:?}");
    }
    assert!(
        server
            .create("tinny", json!({}))
            .await
            .unwrap_err()
            .hint()
            .unwrap()
            .contains("did you mean `tiny`?")
    );
    assert!(server.sandboxes(&SandboxFilter::default()).await.unwrap().is_empty());
    assert!(server.vmms().is_empty());
}

#[tokio::test]
async fn malformed_requests_get_400_in_e2bs_shape() {
    let server = Server::start().await;
    let requests = [
        (Method::POST, "/v2/sandboxes", "{"),
        (Method::POST, "/v2/sandboxes", "[]"),
        (Method::POST, "/sandboxes", "{} {}"),
        (Method::POST, "/sandboxes/any/fork", r#"{"count": 0}"#),
        (Method::POST, "/sandboxes/any/timeout", ""),
        (Method::GET, "/v2/sandboxes?state=asleep", ""),
        (Method::GET, "/v2/sandboxes?limit=0", ""),
        (Method::GET, "/v2/sandboxes?limit=101", ""),
        (Method::GET, "/v2/sandboxes?nextToken=x", ""),
        (Method::GET, "/v2/sandboxes?order=sideways", ""),
        (Method::GET, "/v2/sandboxes?metadata=no-pair", ""),
        (Method::GET, "/sandboxes/%ff", ""),
    ];
    for (method, path, body) in requests {
        let request = http()
            .request(method, format!("{}{path}", server.url()))
            .header("x-api-key", server.key());
        let reply = request.body(body).send().await.unwrap();
        assert_eq!(reply.status(), 400, "{path} {body}");
        let error: Value = reply.json().await.unwrap();
        assert!(error["code"] == 400 && error["message"].is_string(), "{error}");
    }
}

#[tokio::test]
async fn an_agent_answers_only_its_own_token_and_only_on_envds_routes() {
    let server = Server::start().await;
    let (mine, other) = (server.sandbox().await, server.sandbox().await);
    let status = async |method: Method, path: &str, token: &str| {
        let request = http()
            .request(method, format!("{}{path}", server.url()))
            .header("e2b-sandbox-id", mine.id());
        request.header("x-access-token", token).send().await.unwrap().status()
    };
    assert_eq!(status(Method::GET, "/files?path=/etc/hostname", mine.token()).await, 200);
    assert_eq!(status(Method::GET, "/files?path=/etc/hostname", other.token()).await, 401);
    assert_eq!(status(Method::POST, "/process.Process/List", "").await, 401);
    assert_eq!(status(Method::POST, "/aenv/sync", mine.token()).await, 404);

    // Nothing listens on the code interpreter's port here, so a request that is let through gets 502.
    let execute = async |token: &str| {
        let request =
            http().post(format!("{}/execute", server.url())).header("e2b-sandbox-id", mine.id());
        request
            .header("e2b-sandbox-port", "49999")
            .header("x-access-token", token)
            .send()
            .await
            .unwrap()
            .status()
    };
    assert_eq!([execute(other.token()).await, execute(mine.token()).await], [401, 502]);
}

#[tokio::test]
async fn a_missing_or_corrupt_image_leaves_no_template_and_no_layer() {
    let server = Server::start().await;
    let before = server.blobs();
    let layout = tempfile::tempdir().unwrap();
    let good = Layer::default().file("good", 0o644, "converted before the next one fails");
    let image = Image::tiny()
        .and(good)
        .and(Layer::default().file("bad", 0o644, "the original"))
        .write(layout.path());
    for blob in std::fs::read_dir(layout.path().join("blobs/sha256"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if let Ok(text) = std::fs::read_to_string(&blob) {
            std::fs::write(blob, text.replace("the original", "a forgery!!!")).unwrap();
        }
    }

    for (image, cause) in [
        (&*image, "digest"),
        ("oci:/no/such/layout", "/no/such/layout"),
        ("127.0.0.1:1/app", "127.0.0.1:1"),
    ] {
        let said = failure_of(server.cli().args(["pull", image, "--name", "broken"]));
        assert!(said.contains(cause), "{said}");
    }

    assert_eq!(server.templates().await.unwrap().len(), 1);
    eventually("the converted layer has gone", async || server.blobs() == before).await;
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why_and_makes_nothing() {
    let server = Server::start().await;
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().join("data");
    let serve = |program: &std::path::Path| {
        let mut command = Command::new(program);
        command.arg("serve").arg("--data-dir").arg(&dir);
        command
    };

    assert!(failure_of(&mut serve(&binary())).contains("127.0.0.1:8000: the port is in use"));
    assert!(
        failure_of(serve(&binary()).args(["--listen", "127.0.0.1:0"])).contains("run `aenv setup`")
    );
    assert!(
        failure_of(server.cli().args(["serve", "--listen", "127.0.0.1:0"]))
            .contains("another server is using")
    );

    // Another user may not be able to reach the build's directory.
    let copy = scratch.path().join("aenv");
    aenv_harness::output_of(Command::new("install").arg(binary()).arg(&copy));
    aenv_harness::output_of(Command::new("chmod").arg("777").arg(scratch.path()));
    assert!(failure_of(serve(&copy).uid(65534)).contains("needs root"));

    assert!(!dir.exists());
    assert!(server.info().await.is_ok());
}
