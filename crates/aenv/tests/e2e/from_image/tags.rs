//! Tags that move, logins that change, and templates that nobody starts.

use std::time::Duration;

use aenv_harness::registry::ADDRESS;
use aenv_harness::{Seed, eventually, output_of};

use super::*;

#[tokio::test]
async fn a_tag_is_checked_with_head_and_followed_and_its_unused_template_expires() {
    let server = Server::with(Seed::Tiny, &["--recheck-tags=1s", "--keep-images=1s"]).await;
    let mut private = Private::start("127.0.0.1").await;
    private.store_login(&server, LOGIN).await;
    let image = private.push("app:latest", "1");
    // A running sandbox keeps the template from expiring.
    let first = start(&server, &image).await.unwrap();
    private.take_requests();

    eventually("the tag is checked", async || {
        assert_eq!(version_of(&server, &image).await, "1");
        !private.front.state().requests.is_empty()
    })
    .await;
    assert_eq!(private.take_requests(), ["HEAD /v2/app/manifests/latest"]);

    private.push("app:latest", "2");
    eventually("the move is noticed", async || version_of(&server, &image).await == "2").await;
    assert_eq!(first.sh("echo 3 > /proc/sys/vm/drop_caches; cat /version").await, "1");

    private.registry.stop();
    eventually("a check has met the outage", async || {
        assert_eq!(version_of(&server, &image).await, "2");
        private.front.state().unanswered > 0
    })
    .await;
    private.registry.restart().await;

    private.store_login(&server, "ann:revoked").await;
    eventually("the refusal is noticed", async || match start(&server, &image).await {
        Ok(sandbox) => sandbox.kill().await.map(|()| false).unwrap(),
        refused => assert_refused(refused, 403, "denies").hint().is_some(),
    })
    .await;

    assert_eq!(image_templates(&server).await.len(), 1);
    first.kill().await.unwrap();
    eventually("the template expires", async || {
        output_of(server.cli().arg("gc"));
        image_templates(&server).await.is_empty()
    })
    .await;
    server.request(Method::GET, "/templates/aliases/tiny", None).await.unwrap();
}

#[tokio::test]
async fn an_image_on_demand_and_by_digest_is_pulled_again_only_for_a_new_login() {
    let server = Server::with(Seed::Tiny, &["--recheck-tags=1s", "--pool-memory=0"]).await;
    let private = Private::start("127.0.0.1").await;
    private.store_login(&server, LOGIN).await;
    let pushed = output_of(server.cli().args(["push", "tiny", &format!("{ADDRESS}/lazy")]));
    let image = pushed.trim().replace(ADDRESS, &private.front.address);
    assert!(image.contains("@sha256:"));
    let build_after_a_start = async || {
        start(&server, &image).await.unwrap().kill().await.unwrap();
        image_templates(&server).await[0]["buildID"].clone()
    };

    let first = build_after_a_start().await;
    private.take_requests();
    // There is no event to wait for: nothing must happen once the interval has passed.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(build_after_a_start().await, first);
    assert!(!private.take_requests().iter().any(|line| line.contains("/manifests/")));

    // `ann:rotated`
    private.front.state().login = "YW5uOnJvdGF0ZWQ=".into();
    private.store_login(&server, "ann:rotated").await;
    eventually("the image is pulled again", async || build_after_a_start().await != first).await;
    private.front.state().tokens.clear();
    // It reads every layer from the registry, past the cache.
    output_of(server.cli().arg("verify"));
}
