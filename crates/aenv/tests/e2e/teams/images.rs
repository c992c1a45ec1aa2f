//! Where a team's images may come from.

use std::io::{Read, Write};
use std::net::TcpListener;

use aenv_client::{Client, Error};
use aenv_harness::{Image, Layer, Registry, isolate};
use aenv_types::pull::PullRequest;
use serde_json::json;

use super::{assert_refused, build, post, recipe, server, user};

async fn pull(client: &Client, image: &str) -> Result<(), Error> {
    let request = PullRequest { image: image.into(), name: "app".into(), ..Default::default() };
    client.pull(&request, |_| {}).await
}

#[tokio::test]
async fn only_an_admin_reaches_the_servers_files_and_its_loopback() {
    let server = server(&[]).await;
    let (red, layout) = (user(&server, "red").await, tempfile::tempdir().unwrap());
    let local = Image::of([Layer::default().file("file", 0o644, "")]).write(layout.path());

    for image in [&local, "docker-archive:/absent.tar", "127.0.0.1:5000/app", "localhost/app"] {
        assert_refused(pull(&red, image).await, 403, "admin");
        for dockerfile in [format!("FROM {image}"), format!("FROM tiny\nCOPY --from={image} / /")] {
            let failure = build(&red, &recipe("app", &dockerfile)).await.unwrap_err();
            assert!(failure.message.contains("admin"), "{dockerfile}: {failure:?}");
        }
    }
    let push = json!({"template": "tiny", "image": "127.0.0.1:5000/app"});
    assert_refused(post(&red, "/aenv/v1/pushes", push).await, 403, "admin");
    build(&server, &recipe("app", &format!("FROM {local}"))).await.unwrap();
}

/// A registry that gives this answer to everything.
fn answering(answer: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client.read(&mut [0; 8192]);
            let _ = write!(
                client,
                "HTTP/1.1 {answer}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
            );
        }
    });
    address
}

#[tokio::test]
async fn pulls_pushes_redirects_and_token_services_obey_the_allow_list() {
    isolate();
    let unlisted = TcpListener::bind("127.0.0.1:0").unwrap();
    let elsewhere = unlisted.local_addr().unwrap();
    let redirecting = answering(format!("307 Moved\r\nlocation: http://{elsewhere}/v2/"));
    let challenging =
        answering(format!("401 No\r\nwww-authenticate: Bearer realm=\"http://{elsewhere}/token\""));
    let list = format!("127.0.0.1:5000/open,{redirecting},{challenging}");
    let server = server(&["--allow-registry", &list]).await;
    let (red, registry) = (user(&server, "red").await, Registry::start().await);
    let layout = tempfile::tempdir().unwrap();
    let image = Image::of([Layer::default().file("file", 0o644, "")]).write(layout.path());
    let (open, closed) = (registry.push(&image, "open/app"), registry.push(&image, "opener/app"));

    build(&red, &recipe("app", &format!("FROM {open}"))).await.unwrap();
    for client in [&red, &*server] {
        assert_refused(pull(client, &closed).await, 403, "not among the registries");
        let push = json!({"template": "tiny", "image": format!("{elsewhere}/app")});
        assert_refused(
            post(client, "/aenv/v1/pushes", push).await,
            403,
            "not among the registries",
        );
    }
    for listed in [redirecting, challenging] {
        let error = pull(&red, &format!("{listed}/app")).await.unwrap_err();
        assert!(
            error.message().contains(&format!("{elsewhere}, which this server may not use")),
            "{error:?}"
        );
    }
    unlisted.set_nonblocking(true).unwrap();
    assert!(unlisted.accept().is_err(), "the server connected to it");
}

#[tokio::test]
async fn naming_a_layer_that_another_team_has_converted_gives_nothing() {
    let server = server(&[]).await;
    user(&server, "red").await;
    let (red, layout) =
        (Client::clone(&server).within("red".parse().unwrap()), tempfile::tempdir().unwrap());
    let image = Image::of([Layer::default().file("file", 0o644, "private")]).write(layout.path());
    let from_it = recipe("app", &format!("FROM {image}"));
    build(&server, &from_it).await.unwrap();

    // What is left names the layer, as anybody's manifest could, and does not have it.
    for blob in std::fs::read_dir(layout.path().join("blobs/sha256")).unwrap().flatten() {
        if !std::fs::read(blob.path()).unwrap().starts_with(b"{") {
            std::fs::remove_file(blob.path()).unwrap();
        }
    }
    build(&server, &from_it).await.unwrap();
    let failure = build(&red, &from_it).await.unwrap_err();
    assert!(failure.message.contains("cannot pull"), "{failure:?}");
}
