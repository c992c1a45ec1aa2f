//! Token services, redirects and broken connections, from small servers on loopback.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use aenv_image::Image;
use serde_json::Value;

use crate::fixture::{Layout, Tar, assert_says, digest, noise, open};
use crate::registry::login;

/// Answers each request, given as text, and closes its connection. Returns the address.
pub fn serve(answer: impl Fn(&str) -> Vec<u8> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (mut request, mut buffer) = (String::new(), [0; 4096]);
            while let Ok(read @ 1..) = stream.read(&mut buffer) {
                request += &String::from_utf8_lossy(&buffer[..read]);
                let awaits_body = request.starts_with("POST") && request.ends_with("\r\n\r\n");
                if !request.starts_with(['G', 'H', 'P']) {
                    let _ = stream.write_all(&reply("400 Not TLS", "", b""));
                } else if awaits_body || !request.contains("\r\n\r\n") {
                    continue;
                } else {
                    let _ = stream.write_all(&answer(&request));
                }
                break;
            }
        }
    });
    address
}

pub fn reply(status: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
    );
    [head.as_bytes(), body].concat()
}

pub fn path(request: &str) -> &str {
    request.split(' ').nth(1).unwrap()
}

/// A layout's manifest and blobs, as a registry would find them for a request.
pub fn contents() -> impl Fn(&str) -> Vec<u8> + Clone + Send + 'static {
    let layout = Arc::new(Layout::of(&[Tar::default().file("a", noise(300_000)).end()]));
    let index: Value =
        serde_json::from_slice(&fs::read(layout.path().join("index.json")).unwrap()).unwrap();
    move |request| {
        let blob = path(request).split_once("/blobs/").map(|(_, digest)| digest);
        fs::read(layout.blob_path(blob.or(index["manifests"][0]["digest"].as_str()).unwrap()))
            .unwrap()
    }
}

#[tokio::test]
async fn a_token_is_fetched_renewed_and_kept_from_the_host_of_a_redirect() {
    let (contents, epoch) = (contents(), Arc::new(AtomicUsize::new(0)));
    let (granted, blobs) = (epoch.clone(), contents.clone());
    let tokens = serve(move |request| {
        let scoped = request.contains("service=a%2C+b&scope=repository%3Ateam%2Fapp%3Apull");
        let key = match request {
            _ if request.contains("Basic bWU6cHc=") => "token",
            _ if request.starts_with("POST") && request.ends_with("refresh_token=r%26t") => {
                "access_token"
            }
            _ => return reply("401 Unauthorized", "", b""),
        };
        assert!(scoped, "{request}");
        reply("200 OK", "", format!(r#"{{"{key}":"t{granted:?}"}}"#).as_bytes())
    });
    let storage = serve(move |request| match request.contains("authorization") {
        true => reply("400 Leaked", "", b""),
        false => reply("200 OK", "", &blobs(request)),
    });
    let valid = epoch.clone();
    let host = serve(move |request| {
        if !request.contains(&format!("Bearer t{valid:?}\r\n")) {
            let challenge = format!(r#"Bearer realm="http://{tokens}/t",service="a, b""#);
            reply("401 Unauthorized", &format!("www-authenticate: {challenge}\r\n"), b"")
        } else if request.contains("/blobs/") {
            reply("307 Elsewhere", &format!("location: http://{storage}{}\r\n", path(request)), b"")
        } else {
            reply("200 OK", "", &contents(request))
        }
    });

    let name = format!("{host}/team/app");
    assert_says(open(&name).await, "denies anonymous access to team/app");
    for options in [login("me", "pw"), login("<token>", "r&t")] {
        let image = Image::open(&name.parse().unwrap(), &options).await.unwrap();
        epoch.fetch_add(1, Ordering::Relaxed);
        image.fetch(0, |_| {}).await.unwrap();
    }
}

#[tokio::test]
async fn a_broken_download_goes_on_whether_or_not_the_server_knows_ranges() {
    let (contents, starts) = (contents(), Arc::new(Mutex::new(Vec::new())));
    let log = starts.clone();
    let host = serve(move |request| {
        let body = contents(request);
        if body.len() < 10_000 {
            return reply("200 OK", "", &body);
        }
        let range = request.split_once("range: bytes=").and_then(|(_, rest)| rest.split_once('-'));
        let start = range.map_or(0, |(start, _)| start.parse().unwrap());
        let mut log = log.lock().unwrap();
        log.push(start);
        match log.len() {
            1 => reply("200 OK", "", &body)[..100_000].to_vec(),
            2 => reply("503 Busy", "", b""),
            3 => reply("200 OK", "", &body)[..200_000].to_vec(),
            _ => reply("206 Partial Content", "", &body[start..]),
        }
    });
    open(&format!("{host}/app")).await.unwrap().fetch(0, |_| {}).await.unwrap();
    let starts = starts.lock().unwrap();
    assert!(matches!(starts[..], [0, 1..100_000, 1..100_000, 100_000..200_000]), "{starts:?}");
}

#[tokio::test]
async fn a_registry_that_misbehaves_is_refused_by_its_fault() {
    let contents = contents();
    let unlisted = serve(|_| reply("200 OK", "", b"")).replace("127.0.0.1", "[::ffff:7f00:1]");
    let host = serve(move |request| match path(request).split('/').nth(2).unwrap() {
        "circle" => reply("302 Found", &format!("location: {}\r\n", path(request)), b""),
        "downgrade" => reply("302 Found", &format!("location: http://{unlisted}/\r\n"), b""),
        "limited" => reply(
            "429 Too Many",
            "retry-after: 3600\r\n",
            br#"{"errors":[{"message":"slow\u001b down"}]}"#,
        ),
        "barred" => reply("403 No", "", br#"{"errors":[{"message":"your token has expired"}]}"#),
        "huge" => reply("200 OK", "", &vec![b' '; 17 << 20]),
        "page" => reply("200 OK", "", b"<html>"),
        "old" => reply("200 OK", "", br#"{"schemaVersion":1}"#),
        _ => match contents(request) {
            layer if layer.len() > 10_000 => reply("200 OK", "", &layer.repeat(2)),
            document => reply("200 OK", "", &document),
        },
    });
    for (name, words) in [
        ("circle", "redirects without end"),
        ("downgrade", "over plain HTTP"),
        ("limited", "429 Too Many Requests: slow down"),
        ("barred", "or has no such image: your token has expired"),
        ("huge", "sends more than a manifest"),
        ("page", "manifest is malformed"),
        ("old", "schema 1"),
        (&format!("app@{}", digest(b"another")), "manifest is corrupt"),
    ] {
        assert_says(open(&format!("{host}/{name}")).await, words);
    }
    assert_says(
        open(&format!("{host}/app")).await.unwrap().fetch(0, |_| {}).await,
        "more than its",
    );
}

#[tokio::test]
async fn a_manifest_is_fetched_once_until_its_tag_moves_and_a_busy_registry_is_waited_for() {
    let (contents, moved) = (contents(), Arc::new(AtomicUsize::new(0)));
    let (gets, began) = (Arc::new(Mutex::new(Vec::new())), std::time::Instant::now());
    let (log, which) = (gets.clone(), moved.clone());
    let host = serve(move |request| {
        if !request.contains("/manifests/latest") {
            let is_blob = request.contains("/blobs/");
            return if is_blob {
                reply("200 OK", "", &contents(request))
            } else {
                reply("404 No", "", b"")
            };
        }
        let mut manifest = contents(request);
        manifest.extend(b" ".repeat(which.load(Ordering::Relaxed)));
        if request.starts_with("HEAD") {
            return reply(
                "200 OK",
                &format!("docker-content-digest: {}\r\n", digest(&manifest)),
                b"",
            );
        }
        let mut log = log.lock().unwrap();
        log.push(began.elapsed());
        match log.len() {
            1 => reply("429 Too Many", "retry-after: 2\r\n", b""),
            _ => reply("200 OK", "", &manifest),
        }
    });
    let (source, options) = (format!("{host}/app").parse().unwrap(), login("me", "pw"));
    let open = async || Image::open(&source, &options).await.unwrap().source_digest().to_owned();

    let first = open().await;
    assert_eq!(tokio::join!(open(), open(), open()), (first.clone(), first.clone(), first.clone()));
    let times = gets.lock().unwrap().clone();
    assert!(times.len() == 2 && (times[1] - times[0]).as_secs() >= 2, "{times:?}");
    moved.store(1, Ordering::Relaxed);
    assert_ne!(open().await, first);
}

#[tokio::test]
async fn the_operators_logins_open_a_mirror_and_stand_in_for_a_login_that_has_lapsed() {
    let (contents, valid) = (contents(), Arc::new(Mutex::new("Basic b3A6MQ==")));
    let wanted = valid.clone();
    let host = serve(move |request| match request.contains(*wanted.lock().unwrap()) {
        true => reply("200 OK", "", &contents(request)),
        false => reply("401 Unauthorized", "www-authenticate: Basic realm=r\r\n", b""),
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let set_password = |password: &str| {
        let config =
            serde_json::json!({"auths": {&host: {"username": "op", "password": password}}});
        fs::write(&file, config.to_string()).unwrap();
    };
    let mut options = login("me", "lapsed");
    let (direct, mirrored) =
        (format!("{host}/app").parse().unwrap(), "127.0.0.1:1/app".parse().unwrap());
    options.registries.mirrors.push(format!("127.0.0.1:1=http://{host}").parse().unwrap());
    assert_says(Image::open(&direct, &options).await, "denies the user `me`");

    set_password("1");
    options.registries.client =
        aenv_registry::Client::default().with_logins(Some(file.path().into()));
    Image::open(&mirrored, &options).await.unwrap();
    let image = Image::open(&direct, &options).await.unwrap();
    *valid.lock().unwrap() = "Basic b3A6Mg==";
    set_password("2");
    image.fetch(0, |_| {}).await.unwrap();
}
