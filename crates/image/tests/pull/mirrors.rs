//! Mirrors, which are asked in order before the registry.

use std::sync::{Arc, Mutex};

use aenv_image::{Image, PullOptions};

use crate::fixture::assert_says;
use crate::front::{contents, path, reply, serve};
use crate::ranges::{blob_at, part, read_part};
use crate::registry::{Registry, login, sample};

type Log = Arc<Mutex<Vec<String>>>;

fn logged(log: &Log, answer: impl Fn(&str) -> Vec<u8> + Send + 'static) -> String {
    let log = Arc::clone(log);
    serve(move |request| {
        log.lock().unwrap().push(request.to_owned());
        answer(request)
    })
}

fn through(registry: &str, mirrors: &[&str]) -> PullOptions {
    let mut options = login("me", "pw");
    let mirrors =
        mirrors.iter().map(|mirror| format!("{registry}=http://{mirror}").parse().unwrap());
    options.registries.mirrors = mirrors.collect();
    options
}

#[tokio::test]
async fn the_first_mirror_that_has_an_image_serves_it_and_none_sees_the_login() {
    let (real, log) = (Registry::start(|_, _| {}), Log::default());
    real.push(&sample(), "cache/team/app", "");
    let tokens = logged(&log, |_| reply("200 OK", "", br#"{"token":"t"}"#));
    let challenge = format!("www-authenticate: Bearer realm=\"http://{tokens}/\"\r\n");
    let curious = logged(&log, move |_| reply("401 Unauthorized", &challenge, b""));
    let portal = logged(&log, |_| reply("200 OK", "", b"<html>"));
    let (own_log, sound) = (Log::default(), format!("{}/cache", real.host));
    let own = logged(&own_log, |_| reply("404 No", "", b""));
    let options = through(&own, &[&curious, &sound]);

    let image = Image::open(&format!("{own}/team/app").parse().unwrap(), &options).await.unwrap();
    image.fetch(0, |_| {}).await.unwrap();
    assert_eq!(own_log.lock().unwrap().len(), 0);

    let options = through(&own, &[&portal, &sound]);
    let absent = Image::open(&format!("{own}/absent").parse().unwrap(), &options).await;
    let words = format!("{own} has no absent:latest; elsewhere: {portal} sends another document");
    assert_says(absent, &words);
    let log = log.lock().unwrap();
    assert!(log.iter().any(|request| request.contains("Bearer t")));
    assert!(!log.iter().any(|request| request.contains("Basic")));
}

#[tokio::test]
async fn a_layer_that_a_mirror_has_spoilt_comes_from_the_registry() {
    let (sound, spoilt) = (contents(), contents());
    let own = serve(move |request| reply("200 OK", "", &sound(request)));
    let mirror = serve(move |request| match spoilt(request) {
        layer if layer.len() > 10_000 => reply("200 OK", "", &vec![0; layer.len()]),
        document => reply("200 OK", "", &document),
    });
    let source = format!("{own}/app").parse().unwrap();
    let image = Image::open(&source, &through(&own, &[&mirror])).await.unwrap();
    image.fetch(0, |_| {}).await.unwrap();
}

#[tokio::test]
async fn a_mirror_that_fails_is_not_asked_for_every_range() {
    let log = Log::default();
    let [down, empty] =
        ["502 Down", "404 No"].map(|status| logged(&log, move |_| reply(status, "", b"")));
    let own = serve(|_| part());
    let registries = through(&own, &[&down, &format!("{empty}/second")]).registries;
    let blob = blob_at(&registries, &own, "app");
    for _ in 0..5 {
        read_part(&registries.client, &blob).await.unwrap();
    }
    let asked = log.lock().unwrap();
    let asked = asked.iter().map(|request| path(request).split_once("/blobs/").unwrap().0);
    assert_eq!(Vec::from_iter(asked), ["/v2/app", "/v2/second/app"]);
}
