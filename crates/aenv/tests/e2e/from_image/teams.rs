//! A team's rules and quotas, and the layers that teams share.

use aenv_harness::{Seed, eventually};

use super::*;
use crate::teams::{set_team, user};

#[tokio::test]
async fn a_create_obeys_the_rules_for_sources_and_the_quotas() {
    let private = Private::start("127.0.0.1").await;
    let mut server = Server::start().await;
    let (red, layout) = (user(&server, "red").await, tempfile::tempdir().unwrap());
    let (local, image) = (versioned("local").write(layout.path()), private.push("open/app", "1"));
    private.store_login(&red, LOGIN).await;

    for source in [&local, "docker-archive:/absent.tar", &image] {
        assert_refused(start(&red, source).await, 403, "admin");
        let labelled = json!({"templateID": "base", "metadata": {"aenv.image": source}});
        assert_refused(create(&red, labelled).await, 403, "admin");
    }
    assert_refused(create(&red, json!({"templateID": image})).await, 403, "admin");
    assert_refused(create(&server, json!({"templateID": local})).await, 400, "not name an image");
    assert_eq!(version_of(&server, &local).await, "local");
    // The rule holds also when an admin has had the template made.
    assert_refused(start(&user(&server, "default").await, &local).await, 403, "admin");

    server.stop();
    server.restart_with(&["--allow-registry", &format!("{}/open", private.front.address)]).await;
    let closed = image.replace("open", "closed");
    assert_refused(start(&server, &closed).await, 403, "not among the registries");
    for (quota, status, words) in [
        (json!({"templates": 0}), 403, "templates"),
        (json!({"builds": 0}), 429, "pulls"),
        (json!({"memory_mib": 64}), 403, "memory"),
    ] {
        set_team(&server, "red", json!({"quota": quota})).await;
        assert_refused(start(&red, &image).await, status, words);
    }
    assert_eq!(private.take_requests(), [""; 0]);
}

#[tokio::test]
async fn teams_share_the_layers_that_each_may_read_and_no_others() {
    let (private, impostor) = (Private::start("127.0.0.1").await, Front::start(LOGIN_IN_BASE64));
    let allowed = format!("{},{}", private.front.address, impostor.address);
    let server = Server::with(Seed::Tiny, &["--allow-registry", &allowed]).await;
    let (red, blue) = (user(&server, "red").await, user(&server, "blue").await);
    let (image, copy) = (private.push("red/app", "private"), private.push("other/app", "private"));

    private.store_login(&red, LOGIN).await;
    assert_eq!(version_of(&red, &image).await, "private");
    let requests = private.take_requests();
    let digests: Vec<_> = downloads(&requests).iter().map(|it| &it[it.len() - 64..]).collect();
    let [_, layers @ ..] = &digests[..] else { panic!("{requests:#?}") };
    assert_eq!(layers.len(), 2);

    // Another team proves its access with one byte of each layer, and downloads none.
    private.store_login(&blue, LOGIN).await;
    assert_eq!(version_of(&blue, &copy).await, "private");
    let requests = private.take_requests();
    assert_eq!(downloads(&requests).len(), 1, "only the configuration: {requests:#?}");
    for layer in layers {
        assert!(requests.contains(&format!("GET /v2/other/app/blobs/sha256:{layer} ranged")));
    }

    // A team gets nothing without a login, nor with one that reads everything but one layer.
    for (team, layer) in ["green", "grey"].into_iter().zip(layers) {
        let outsider = user(&server, team).await;
        assert_refused(start(&outsider, &image).await, 403, "denies anonymous access");
        private.store_login(&outsider, LOGIN).await;
        private.front.state().forbidden = Some((*layer).to_owned());
        assert_refused(start(&outsider, &image).await, 403, "cannot download the layer");
        assert_eq!(image_templates(&outsider).await, [Value::Null; 0]);
    }

    // The word of another registry proves nothing, so its layers are downloaded and verified.
    let elsewhere = Private { front: impostor, ..private };
    let yellow = user(&server, "yellow").await;
    elsewhere.store_login(&yellow, LOGIN).await;
    let image = format!("{}/red/app", elsewhere.front.address);
    let has_all = async || downloads(&elsewhere.front.state().requests).len() == 3;
    tokio::select! {
        early = start(&yellow, &image) => panic!("it ended without the downloads: {early:?}"),
        () = eventually("both layers are downloaded", has_all) => {}
    }
}
