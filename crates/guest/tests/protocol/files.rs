use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use serde_json::{Value, json};

use crate::client::{Guest, Headers, assert_fault, bytes_of, json_of};

pub const RAW: (&str, &str) = ("content-type", "application/octet-stream");
const FORM: (&str, &str) = ("content-type", "multipart/form-data; boundary=\"b\"");
const GZIP: (&str, &str) = ("content-encoding", "gzip");

pub async fn upload(guest: &Guest, query: &str, headers: Headers<'_>, body: &[u8]) -> Value {
    json_of(guest.send("POST", &format!("/files?{query}"), headers, body.to_vec()).await).await
}

fn form(files: &[(&str, &str)]) -> Vec<u8> {
    let part = |(name, content): &(&str, &str)| {
        let disposition = format!("form-data; name=\"file\"; filename=\"{name}\"");
        format!("--b\r\nContent-Disposition: {disposition}\r\n\r\n{content}\r\n")
    };
    (files.iter().map(part).collect::<String>() + "--b--\r\n").into()
}

fn drain(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    drain(GzEncoder::new(bytes, Compression::fast()))
}

#[tokio::test]
async fn a_form_writes_each_file_at_its_full_path_for_the_user() {
    let guest = Guest::new().await;
    let absolute = guest.path("new/b.txt");
    let files = form(&[("deep/er/a.txt", "one"), (absolute.to_str().unwrap(), "")]);
    let expected = json!([
        {"name": "a.txt", "path": guest.home("deep/er/a.txt"), "type": "file"},
        {"name": "b.txt", "path": absolute, "type": "file"},
    ]);
    assert_eq!(upload(&guest, "", &[FORM, GZIP], &gzip(&files)).await, expected);
    assert_eq!(fs::read(guest.home("deep/er/a.txt")).unwrap(), b"one");
    for made in [guest.home("deep"), guest.home("deep/er/a.txt"), guest.path("new"), absolute] {
        let made = made.metadata().unwrap();
        assert_eq!((made.uid(), made.gid()), (1500, 1600));
    }
    assert_eq!(guest.path("").metadata().unwrap().uid(), 0);
    upload(&guest, "path=a+b%26c&username=root", &[FORM], &form(&[("other", "two")])).await;
    assert_eq!(guest.path("a b&c").metadata().unwrap().uid(), 0);
}

#[tokio::test]
async fn files_of_any_size_come_back_as_they_went_with_or_without_gzip() {
    let guest = Guest::new().await;
    for size in [0u32, 5, 128 << 10, 3_000_001] {
        let content: Vec<u8> =
            (0..size).map(|n| n.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect();
        upload(&guest, "path=plain", &[RAW], &content).await;
        let response = guest.send("GET", "/files?path=plain", &[], "").await;
        assert_eq!(response.headers()["content-length"], size.to_string());
        assert!(bytes_of(response).await == content);

        upload(&guest, "path=packed", &[RAW, GZIP], &gzip(&content)).await;
        let response =
            guest.send("GET", "/files?path=packed", &[("accept-encoding", "gzip")], "").await;
        assert_eq!(response.headers()["content-encoding"], "gzip");
        assert!(drain(GzDecoder::new(&*bytes_of(response).await)) == content);
    }
    let version = bytes_of(guest.send("GET", "/files?path=/proc/version", &[], "").await).await;
    assert_eq!(version, fs::read("/proc/version").unwrap());
}

#[tokio::test]
async fn a_range_gives_those_bytes_uncompressed() {
    let guest = Guest::new().await;
    fs::write(guest.home("f"), "0123456789").unwrap();
    for (range, status, described, content) in [
        ("bytes=2-4", 206, "bytes 2-4/10", "234"),
        ("bytes=7-", 206, "bytes 7-9/10", "789"),
        ("bytes=-2", 206, "bytes 8-9/10", "89"),
        ("bytes=9-99", 206, "bytes 9-9/10", "9"),
        ("bytes=10-", 416, "bytes */10", ""),
    ] {
        let headers = [("range", range), ("accept-encoding", "gzip")];
        let response = guest.send("GET", "/files?path=f", &headers, "").await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["content-range"], described);
        assert_eq!(bytes_of(response).await, content);
    }
}

#[tokio::test]
async fn each_upload_replaces_the_metadata() {
    let guest = Guest::new().await;
    let stored =
        async || guest.filesystem("Stat", json!({"path": "f"})).await["entry"]["metadata"].take();
    let reply = upload(&guest, "path=f", &[RAW, ("X-Metadata-Author", "Ada L")], b"x").await;
    assert_eq!(reply[0]["metadata"], json!({"author": "Ada L"}));
    assert_eq!(stored().await, json!({"author": "Ada L"}));
    let long = "x".repeat(5000);
    assert_fault(
        &upload(&guest, "path=f", &[RAW, ("x-metadata-a", &long)], b"").await,
        400,
        "4096",
    );
    upload(&guest, "path=f", &[RAW], b"y").await;
    assert_eq!(stored().await, Value::Null);
}

#[tokio::test]
async fn a_bad_transfer_names_its_cause_and_spares_the_file() {
    let guest = Guest::new().await;
    guest.run("mkdir dir; mkfifo pipe; echo kept > file").await;
    let (large, twice) = (vec![0; 8 << 20], form(&[("a", "1"), ("a", "2")]));
    let cases: [(&str, Headers<'_>, &[u8], u16, &str); 10] = [
        ("path=dir", &[RAW], &large, 400, "is a directory"),
        ("path=pipe", &[RAW], b"", 400, "not a regular file"),
        ("path=file/below", &[RAW], b"", 400, "is not a directory"),
        ("path=file&username=ghost", &[RAW], b"", 401, "ghost"),
        ("path=file", &[RAW, GZIP], b"this is not gzip", 400, "gzip"),
        ("path=file", &[RAW, ("content-encoding", "br")], b"", 400, "br"),
        ("path=file", &[("content-type", "text/plain")], b"", 400, "text/plain"),
        ("path=file", &[FORM], &twice[..70], 400, "incomplete data"),
        ("", &[RAW], b"", 400, "`path`"),
        ("", &[FORM], &twice, 400, "several files"),
    ];
    for (query, headers, body, status, words) in cases {
        assert_fault(&upload(&guest, query, headers, body).await, status, words);
    }
    assert_eq!(fs::read(guest.home("file")).unwrap(), b"kept\n");
    for (path, status, words) in
        [("absent", 404, "no such file"), ("dir", 400, "is a directory"), ("pipe", 400, "regular")]
    {
        let response = guest.send("GET", &format!("/files?path={path}"), &[], "").await;
        assert_eq!(response.status(), status);
        assert_fault(&json_of(response).await, status, words);
    }
}

#[tokio::test]
async fn a_full_disk_is_507() {
    let guest = Guest::new().await;
    // Mounted in the command's own namespace, so it ends with the command.
    let script = "exec unshare -m sh -c 'mount -t tmpfs -o size=64k tmpfs etc && echo && cat'";
    guest.init(json!({"user": "root"})).await;
    let mut holder = guest.start(crate::client::sh(script), &[]).await;
    let pid = holder.pid().await;
    assert!(holder.next().await.unwrap()["event"]["data"]["stdout"].is_string());
    let query = format!("path=/proc/{pid}/cwd/etc/large");
    assert_fault(&upload(&guest, &query, &[RAW], &vec![0; 1 << 20]).await, 507, "no space left");
}
