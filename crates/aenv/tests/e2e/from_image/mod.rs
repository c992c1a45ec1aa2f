//! Creates that name an image instead of a template.

mod sharing;
mod tags;
mod teams;

use aenv_client::{Client, Error, Method, Sandbox};
use aenv_harness::registry::Front;
use aenv_harness::{Image, Layer, Registry, Server, Shell};
use serde_json::{Value, json};

use crate::sdk::Sdks;

const LOGIN: &str = "ann:s3:cret";
const LOGIN_IN_BASE64: &str = "YW5uOnMzOmNyZXQ=";

/// A real registry, behind a front that demands [`LOGIN`] and records the requests.
struct Private {
    registry: Registry,
    front: Front,
}

impl Private {
    async fn start(host: &str) -> Self {
        Self { registry: Registry::start().await, front: Front::start_at(host, LOGIN_IN_BASE64) }
    }

    /// Pushes an image of two layers whose `/version` has this text, and gives its reference.
    fn push(&self, name: &str, version: &str) -> String {
        let layout = tempfile::tempdir().unwrap();
        self.registry.push(&versioned(version).write(layout.path()), name);
        format!("{}/{name}", self.front.address)
    }

    fn secret(&self) -> String {
        format!("login.{}", self.front.address.replace(':', "_"))
    }

    async fn store_login(&self, client: &Client, login: &str) {
        let _ = client.request(Method::DELETE, &format!("/secrets/{}", self.secret()), None).await;
        let secret = json!({"name": self.secret(), "value": login});
        client.request(Method::POST, "/secrets", Some(&secret)).await.unwrap();
    }

    /// The requests since the last call.
    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.front.state().requests)
    }
}

/// The requests for whole blobs.
fn downloads(requests: &[String]) -> Vec<&String> {
    requests.iter().filter(|line| line.contains("/blobs/") && !line.ends_with("ranged")).collect()
}

fn versioned(version: &str) -> Image {
    Image::of([Layer::busybox(), Layer::default().file("version", 0o644, version)])
}

async fn create(client: &Client, mut body: Value) -> Result<Sandbox, Error> {
    body["timeout"] = json!(3600);
    let (_, started) = client.request(Method::POST, "/sandboxes", Some(&body)).await?;
    client.sandbox(started["sandboxID"].as_str().unwrap()).await
}

async fn start(client: &Client, image: &str) -> Result<Sandbox, Error> {
    create(client, json!({"image": image, "memoryMB": 128})).await
}

/// Starts a sandbox, reads its `/version`, and ends it.
async fn version_of(client: &Client, image: &str) -> String {
    let sandbox = start(client, image).await.unwrap();
    let version = sandbox.sh("cat /version").await;
    sandbox.kill().await.unwrap();
    version
}

/// The templates that creates have made.
async fn image_templates(client: &Client) -> Vec<Value> {
    let (_, all) = client.request(Method::GET, "/templates", None).await.unwrap();
    let is_of_image = |it: &&Value| it["aliases"][0].as_str().unwrap().starts_with("image-");
    all.as_array().unwrap().iter().filter(is_of_image).cloned().collect()
}

#[track_caller]
fn assert_refused(result: Result<Sandbox, Error>, status: u16, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.status().unwrap() == status && error.message().contains(words), "{error:?}");
    error
}

#[tokio::test]
async fn e2bs_sdks_and_our_package_start_an_image_and_tell_whose_fault_a_failure_is() {
    let (server, private) = (Server::start().await, Private::start("127.0.0.1").await);
    let mut sdks = Sdks::plain(server.cli());
    sdks.variables.insert("IMAGE".into(), private.push("swe/task-17:v2", "17"));
    sdks.variables.insert("LOGIN".into(), LOGIN.into());

    sdks.python(&["from_image.py"]);
    sdks.node(&["from-image.test.ts"]);

    assert_eq!(image_templates(&server).await.len(), 1);
    assert_eq!(downloads(&private.take_requests()).len(), 3, "a configuration and two layers");
}

#[tokio::test]
async fn each_failure_names_its_cause_and_leaves_no_template() {
    let (server, mut private) = (Server::start().await, Private::start("127.0.0.1").await);
    let image = private.push("app:1", "1");

    let error = assert_refused(start(&server, &image).await, 403, "denies anonymous access");
    assert!(error.hint().unwrap().contains(&private.secret()), "{error:?}");
    private.store_login(&server, "ann:wrong").await;
    assert_refused(start(&server, &image).await, 403, "denies the user `ann` access");
    private.store_login(&server, "token").await;
    assert_refused(start(&server, &image).await, 400, "USER:PASSWORD");
    private.store_login(&server, LOGIN).await;

    assert_refused(start(&server, &format!("{image}0")).await, 404, "has no app:10");
    let layout = tempfile::tempdir().unwrap();
    private.registry.push(&versioned("1").architecture("arm64").write(layout.path()), "app:1-arm");
    assert_refused(start(&server, &format!("{image}-arm")).await, 400, "only for: linux/arm64");

    private.take_requests();
    for (body, status, words) in [
        (json!({"templateID": "app:1"}), 404, "the template does not exist"),
        (json!({"templateID": "tiny", "image": image}), 400, "`templateID` names `tiny`"),
        (json!({"image": image, "metadata": {"aenv.image": "other"}}), 400, "`aenv.image` names"),
        (json!({"image": "Not An Image"}), 400, "does not name an image"),
        (json!({"image": image, "memoryMB": 3}), 400, "MiB"),
    ] {
        assert_refused(create(&server, body).await, status, words);
    }
    assert_eq!(private.take_requests(), [""; 0]);

    private.registry.stop();
    assert_refused(start(&server, &image).await, 503, "cannot reach");
    assert_eq!(image_templates(&server).await, [Value::Null; 0]);
}
