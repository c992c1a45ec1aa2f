//! S3, always with an endpoint on this machine.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, slice};

use aenv_store::{CHUNK, Fault, OpenError, SharedStore, Store, StoreError};
use aenv_types::BlobId;
use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3Builder;
use tempfile::TempDir;

use crate::rig::{MIB, Rig, fault, mixed, noise, scan, until};

const KEY: (&str, &str) = ("AWS_ACCESS_KEY_ID", "tester");
const SECRET: (&str, &str) = ("AWS_SECRET_ACCESS_KEY", "not-a-secret");

fn config(location: &str, endpoint: &str, keys: &[(&str, &str)]) -> SharedStore {
    let all = keys.iter().copied().chain([("AWS_ENDPOINT_URL", endpoint)]);
    let variables = all.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    SharedStore::new(location.parse().unwrap(), "me".into()).with_variables(variables)
}

fn open(config: &SharedStore) -> Result<Store, OpenError> {
    Store::open_with(TempDir::new().unwrap().path(), Some(config), MIB as u64)
}

#[test]
fn bad_settings_are_named_before_any_request_and_silence_ends_in_an_error() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let endpoint = format!("http://{address}");
    let refused = |endpoint: &str, keys: &[_], cause: &str| {
        let mut config = config("s3://bucket", endpoint, keys);
        config.patience = Duration::from_millis(500);
        let error = open(&config).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("s3://bucket"), "{error}");
        assert!(!format!("{error} {config:?}").contains(SECRET.1));
    };
    refused(&endpoint, &[KEY], "AWS_SECRET_ACCESS_KEY is not set");
    refused(&endpoint, &[SECRET], "AWS_ACCESS_KEY_ID is not set");
    refused(&address, &[KEY, SECRET], "is not an http://");
    silent.set_nonblocking(true).unwrap();
    assert!(silent.accept().is_err());
    refused(&endpoint, &[KEY, SECRET], "did not answer");
}

struct Minio {
    process: Child,
    address: SocketAddr,
    _data: TempDir,
}

impl Minio {
    fn start() -> Self {
        let data = TempDir::new().unwrap();
        fs::create_dir(data.path().join("bucket")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let process = Command::new(std::env::var_os("AENV_MINIO").unwrap_or("minio".into()))
            .args(["server", "--quiet", "--address", &address.to_string()])
            .arg(data.path())
            .envs([("MINIO_ROOT_USER", KEY.1), ("MINIO_ROOT_PASSWORD", SECRET.1)])
            .envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off"), ("MINIO_CI_CD", "on")])
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let minio = Self { process, address, _data: data };
        until("MinIO listens", || TcpStream::connect(address).is_ok());
        minio
    }

    fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    fn overwrite(&self, id: &BlobId, bytes: Bytes) {
        let client = AmazonS3Builder::new().with_bucket_name("bucket").with_allow_http(true);
        let client = client.with_access_key_id(KEY.1).with_secret_access_key(SECRET.1);
        let client = client.with_endpoint(self.endpoint()).build().unwrap();
        let (path, runtime) = (format!("a/b/packed/{id}").into(), tokio::runtime::Runtime::new());
        runtime.unwrap().block_on(client.put(&path, bytes.into())).unwrap();
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
#[ignore = "long: it needs MinIO, on the PATH or as AENV_MINIO"]
fn minio_as_a_real_s3_service_stores_serves_lists_and_deletes_blobs() {
    let minio = Minio::start();
    let shared = config("s3://bucket/a/b", &minio.endpoint(), &[KEY, SECRET]);
    let rig = Rig::with(TempDir::new().unwrap(), shared.clone(), 4 * MIB);
    let blobs = [noise(1, 17 * MIB), mixed(2, 3 * MIB), noise(3, 5), Vec::new()];
    let ids = blobs.each_ref().map(|bytes| rig.uploaded(bytes));

    let rig = rig.cold();
    for (id, bytes) in ids.iter().zip(&blobs) {
        scan(&rig.open_blob(id).unwrap(), bytes, 300_000);
        rig.verify(id).unwrap();
    }
    assert_eq!(rig.list_all().unwrap().len(), 4);
    assert!(matches!(rig.open_blob(&BlobId::random()), Err(StoreError::Missing(_))));

    let refused = |config: &SharedStore| open(config).unwrap_err().to_string();
    let mut other = shared;
    other.owner = "them".into();
    assert!(refused(&other).contains("another data directory"));
    let absent = refused(&config("s3://absent", &minio.endpoint(), &[KEY, SECRET]));
    assert!(absent.contains("does not exist"), "{absent}");
    let denied = refused(&config("s3://bucket", &minio.endpoint(), &[KEY, (SECRET.0, "wrong")]));
    assert!(denied.contains("SignatureDoesNotMatch"), "{denied}");

    let rig = rig.cold();
    let blob = rig.open_blob(&ids[0]).unwrap();
    for length in [MIB, 0] {
        minio.overwrite(&ids[0], blobs[0][..length].to_vec().into());
        assert_eq!(fault(&blob, 100 * CHUNK), Fault::Corrupt);
        assert_eq!(rig.verify(&ids[0]).unwrap_err().fault(), Some(Fault::Corrupt));
    }
    rig.remove_all(&[ids[0].clone(), ids[0].clone()])
        .and(rig.remove_all(&ids[..1]))
        .and(rig.remove_all(&ids[2..]))
        .unwrap();
    assert_eq!(rig.list_all().unwrap().len(), 1);

    drop(minio);
    let error = rig.impatient().warm(slice::from_ref(&ids[1])).unwrap_err();
    assert_eq!(error.fault(), Some(Fault::Unavailable), "{error}");
}

/// A service that answers as S3 does, but for one of the ways in which Alibaba's OSS differs.
fn nearly_s3(quirk: &'static str) -> String {
    use std::io::{BufRead, BufReader, Read, Write};

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |head: &str| match head.split(' ').next().unwrap() {
        _ if head.contains("aenv-store.json") => ("404 Not Found", "", ""),
        "PUT" if quirk == "condition" => ("400 Bad Request", "", "<Code>NotImplemented</Code>"),
        "PUT" => ("200 OK", "", ""),
        "POST" => ("400 Bad Request", "", "<Code>MissingArgument</Code>"),
        _ if quirk == "range" => ("200 OK", "", "0123456789"),
        _ if head.contains("bytes=4-") => ("206 Part", "content-range: bytes 4-9/10\r\n", "456789"),
        _ => ("206 Part", "content-range: bytes 0-9/10\r\n", "0123456789"),
    };
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (mut reader, mut head) = (BufReader::new(&stream), String::new());
            while reader.read_line(&mut head).unwrap_or(0) > 2 {}
            let length =
                head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
            let _ = reader.read_exact(&mut vec![0; length.unwrap_or(0)]);
            let (status, more, body) = answer(&head);
            let usual =
                "connection: close\r\netag: a\r\nlast-modified: Mon, 01 Jan 2024 00:00:00 GMT";
            let length = body.len();
            let _ = write!(
                &stream,
                "HTTP/1.1 {status}\r\n{usual}\r\n{more}content-length: {length}\r\n\r\n{body}"
            );
        }
    });
    endpoint
}

#[test]
fn a_service_that_differs_from_s3_is_refused_at_the_start() {
    for quirk in ["condition", "range", "delete several"] {
        let mut config = config("s3://bucket", &nearly_s3(quirk), &[KEY, SECRET]);
        config.patience = Duration::from_secs(3);
        let error = open(&config).unwrap_err().to_string();
        assert!(error.split(", as S3 can").next().unwrap().contains(quirk), "{error}");
    }
}
