//! Reading parts of a blob, from servers that keep to the protocol and from those that do not.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use aenv_image::{Image, Registries, RegistryError, RemoteBlob};
use aenv_registry::{Client, Fetched};

use crate::fixture::{assert_says, digest, noise, options};
use crate::front::{path, reply, serve};
use crate::registry::{Registry, login, sample};

const SIZE: usize = 100_000;
const PART: Range<u64> = 1000..3000;

pub fn blob_at(registries: &Registries, host: &str, name: &str) -> RemoteBlob {
    let repositories = vec![registries.repository(host, name, login("me", "pw").credentials)];
    RemoteBlob { digest: digest(&noise(SIZE)), size: SIZE as u64, repositories }
}

/// The right answer to a request for [`PART`].
pub fn part() -> Vec<u8> {
    reply("206 Partial", "content-range: bytes 1000-2999/100000\r\n", &noise(3000)[1000..])
}

pub async fn read_part(client: &Client, blob: &RemoteBlob) -> Result<(), RegistryError> {
    let Fetched::Range(bytes) = client.read_range(blob, PART).await? else { panic!("not a range") };
    assert_eq!(bytes, noise(3000)[1000..]);
    Ok(())
}

async fn read_whole(blob: &RemoteBlob) -> (Vec<u8>, Result<(), RegistryError>) {
    let fetched = Client::default().read_range(blob, PART).await.unwrap();
    let (Fetched::Whole(mut whole), mut bytes) = (fetched, Vec::new()) else { panic!("a range") };
    loop {
        match whole.next().await {
            Ok(Some(chunk)) => bytes.extend(chunk),
            end => return (bytes, end.map(drop)),
        }
    }
}

/// Passes connections on to `to`, and counts them.
fn counting(to: String, count: Arc<AtomicUsize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            count.fetch_add(1, SeqCst);
            let far = TcpStream::connect(&to).unwrap();
            let back = (far.try_clone().unwrap(), near.try_clone().unwrap());
            for (mut from, mut to) in [(near, far), back] {
                std::thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    address
}

#[tokio::test]
async fn a_real_registry_gives_any_range_over_one_connection() {
    let (registry, layout, connections) = (Registry::start(|_, _| {}), sample(), Arc::default());
    registry.push(&layout, "app", "");
    let source = format!("{}/app", counting(registry.host.clone(), Arc::clone(&connections)));
    let image = Image::open(&source.parse().unwrap(), &options()).await.unwrap();
    let stored = serde_json::to_string(&image.remote(&image.layers()[0]).unwrap()).unwrap();
    let (blob, client): (RemoteBlob, _) =
        (serde_json::from_str(&stored).unwrap(), Client::default());
    let bytes = std::fs::read(layout.blob_path(&blob.digest)).unwrap();

    client.read_range(&blob, 0..1).await.unwrap();
    let opened = connections.load(SeqCst);
    let end = bytes.len();
    for range in
        [0..end, end - 1..end, 7..7].into_iter().chain((1..20).map(|n| n * 99_999..n * 100_100))
    {
        let fetched = client.read_range(&blob, range.start as u64..range.end as u64).await.unwrap();
        assert!(matches!(fetched, Fetched::Range(part) if part == bytes[range]));
    }
    assert!(connections.load(SeqCst) - opened <= 2);
    assert_says(client.read_range(&blob, 0..blob.size + 1).await, "not inside a blob");
    let absent = RemoteBlob { digest: digest(b"absent"), ..blob };
    assert!(client.read_range(&absent, PART).await.unwrap_err().is_missing());
}

#[tokio::test]
async fn a_signed_location_is_used_until_it_expires_and_never_shown_the_login() {
    let (epoch, redirects) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let valid = epoch.clone();
    let storage = serve(move |request| match path(request) == format!("/b?signed={valid:?}") {
        _ if request.contains("authorization") => reply("400 Leaked", "", b""),
        true => part(),
        false => reply("403 Expired", "", b""),
    });
    let (signed, asked) = (epoch.clone(), redirects.clone());
    let host = serve(move |request| {
        if !request.contains("Basic bWU6cHc=") {
            return reply("401 Unauthorized", "www-authenticate: Basic realm=\"a\"\r\n", b"");
        }
        asked.fetch_add(1, SeqCst);
        reply("307 Elsewhere", &format!("location: http://{storage}/b?signed={signed:?}\r\n"), b"")
    });
    let (blob, client) = (blob_at(&Registries::default(), &host, "app"), Client::default());
    for round in 1..=2 {
        for _ in 0..3 {
            read_part(&client, &blob).await.unwrap();
        }
        assert_eq!(redirects.load(SeqCst), round);
        epoch.fetch_add(1, SeqCst);
    }
}

#[tokio::test]
async fn a_wrong_or_short_range_is_refused() {
    let host = serve(|request| {
        let ranged = |range: &str, length| {
            reply("206 Partial", &format!("content-range: bytes {range}\r\n"), &noise(length))
        };
        match path(request).split('/').nth(2).unwrap() {
            "shifted" => ranged("0-1999/100000", 2000),
            "narrow" => ranged("1000-1999/100000", 1000),
            "short" => ranged("1000-2999/100000", 1999),
            "long" => ranged("1000-2999/*", 2001),
            "unlabelled" => reply("206 Partial", "", &noise(2000)),
            "resized" => ranged("1000-2999/100001", 2000),
            "encoded" => reply("206 Partial", "content-encoding: gzip\r\n", &noise(2000)),
            _ => reply("200 OK", "", &noise(2000)),
        }
    });
    let ranges = ["shifted", "narrow", "short", "long", "unlabelled"].map(|n| (n, "another range"));
    let others =
        [("resized", "another size"), ("page", "another size"), ("encoded", "an encoding")];
    for (name, words) in ranges.into_iter().chain(others) {
        let blob = blob_at(&Registries::default(), &host, name);
        assert_says(Client::default().read_range(&blob, PART).await, words);
    }
}

#[tokio::test]
async fn a_registry_that_ignores_ranges_gives_the_whole_blob_checked() {
    let served = AtomicUsize::new(0);
    let host = serve(move |request| match path(request).split('/').nth(2).unwrap() {
        "rotten" => reply("200 OK", "", &[0; SIZE]),
        "app" if served.fetch_add(1, SeqCst) == 0 => {
            reply("200 OK", "", &noise(SIZE))[..50_000].into()
        }
        _ => reply("200 OK", "", &noise(SIZE)),
    });
    let (bytes, end) = read_whole(&blob_at(&Registries::default(), &host, "app")).await;
    assert!(end.is_ok() && bytes == noise(SIZE));
    let (bytes, end) = read_whole(&blob_at(&Registries::default(), &host, "rotten")).await;
    assert!(bytes.len() < SIZE);
    assert_says(end, "does not have its digest");
}

#[tokio::test]
async fn failures_that_may_pass_are_tried_again_for_a_while() {
    let served = AtomicUsize::new(0);
    let host = serve(move |request| match path(request).split('/').nth(2).unwrap() {
        "app" => match served.fetch_add(1, SeqCst) {
            0 => reply("503 Busy", "", b""),
            1 => reply("429 Too Many", "", b""),
            2 => part()[..1000].to_vec(),
            3 => Vec::new(),
            _ => part(),
        },
        _ => reply("500 Broken", "", b""),
    });
    read_part(&Client::default(), &blob_at(&Registries::default(), &host, "app")).await.unwrap();

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let mute_host = mute.local_addr().unwrap().to_string();
    let hasty = Client::with_patience(Duration::from_millis(900));
    let error =
        read_part(&hasty, &blob_at(&Registries::default(), &host, "broken")).await.unwrap_err();
    assert!(error.is_transient());
    let error =
        read_part(&hasty, &blob_at(&Registries::default(), &mute_host, "app")).await.unwrap_err();
    assert!(error.is_transient() && error.to_string().ends_with("does not answer in time"));
}

#[tokio::test]
async fn a_blob_is_still_read_after_the_repository_that_last_named_it_has_gone() {
    let host = serve(
        |request| if request.contains("/v2/old/") { part() } else { reply("404 No", "", b"") },
    );
    let [old, new] = ["old", "new"].map(|name| blob_at(&Registries::default(), &host, name));
    assert!(read_part(&Client::default(), &new).await.unwrap_err().is_missing());
    let both = new.clone().with_fallbacks_from(&old);
    assert_eq!(new.with_fallbacks_from(&both), both);
    read_part(&Client::default(), &both).await.unwrap();
}
