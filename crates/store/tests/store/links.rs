//! Links, against a server that has one blob.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier};
use std::{fs, slice, thread};

use aenv_registry::Registries;
use aenv_store::{CHUNK, Fault, RemoteBlob, Store, packed};
use aenv_types::BlobId;
use aenv_types::pull::Credentials;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::rig::{MIB, Rig, fault, noise, scan, touch};

#[derive(Clone)]
struct Registry {
    host: String,
    digest: String,
    /// Empty once it is deleted.
    blob: Arc<Mutex<Arc<Vec<u8>>>>,
    ranges: bool,
}

impl Registry {
    fn start(bytes: &[u8], ranges: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry = Self {
            host: listener.local_addr().unwrap().to_string(),
            digest: aenv_registry::digest::finish(Sha256::new_with_prefix(bytes)),
            blob: Arc::new(Mutex::new(bytes.to_vec().into())),
            ranges,
        };
        let serving = registry.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let registry = serving.clone();
                thread::spawn(move || registry.answer(&client));
            }
        });
        registry
    }

    fn answer(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(client);
        // The client tries TLS first.
        if !reader.fill_buf()?.starts_with(b"GET") {
            return Ok(());
        }
        let head: Vec<_> =
            reader.lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
        let range =
            head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let blob = Arc::clone(&self.blob.lock());
        let (status, body) = match range {
            None => ("200 OK".to_owned(), &[][..]),
            Some(_) if blob.is_empty() => ("404 Not Found".to_owned(), &[][..]),
            Some((first, last)) if self.ranges => (
                format!("206 Partial\r\ncontent-range: bytes {first}-{last}/{}", blob.len()),
                &blob[first.parse().unwrap()..=last.parse().unwrap()],
            ),
            Some(_) => ("200 OK".to_owned(), &blob[..]),
        };
        write!(
            client,
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        )?;
        client.write_all(body)
    }

    fn target(&self) -> RemoteBlob {
        let registries = Registries { insecure: vec![self.host.clone()], ..Registries::default() };
        let login = Credentials { username: "user".into(), password: "open sesame".into() };
        let repositories = vec![registries.repository(&self.host, "app", Some(login))];
        RemoteBlob {
            digest: self.digest.clone(),
            size: self.blob.lock().len() as u64,
            repositories,
        }
    }

    fn link(&self, store: &Store) -> BlobId {
        let id = BlobId::random();
        store.link(&id, self.target()).unwrap();
        id
    }
}

#[test]
fn a_link_is_read_by_range_and_uploaded_without_its_login() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, 2 * MIB + 100));
    let registry = Registry::start(&bytes, true);
    let id = registry.link(&rig);
    assert_eq!(rig.cost(|| touch(&rig.open_blob(&id).unwrap(), &bytes, [0, 9, 0])), (2, 2 * CHUNK));
    rig.upload(slice::from_ref(&id)).unwrap();
    let mut stored = String::new();
    let object = fs::read(rig.object(&id)).unwrap();
    packed::unpack(&id, &object, |bytes| stored += &String::from_utf8_lossy(bytes)).unwrap();
    assert!(stored.contains(&registry.digest) && !stored.contains("sesame"), "{stored}");

    let rig = rig.restart_after(|_| {});
    assert_eq!(rig.cost(|| touch(&rig.open_blob(&id).unwrap(), &bytes, [0, 9])), (0, 0));
    let rig = rig.cold();
    scan(&rig.open_blob(&id).unwrap(), &bytes, 300_000);
    assert_eq!(rig.linked(&id).unwrap(), Some(registry.target()));
    assert_eq!(rig.linked(&rig.uploaded(b"plain")).unwrap(), None);
    rig.verify(&id).and(rig.remove_all(&[id])).unwrap();
    assert_eq!(fs::read_dir(rig.path("local/logins")).unwrap().count(), 0);
}

#[test]
fn linking_again_gives_open_readers_another_way_to_the_same_bytes() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, MIB));
    let first = Registry::start(&bytes, true);
    let blob = rig.open_blob(&first.link(&rig)).unwrap();
    *first.blob.lock() = Arc::default();
    assert_eq!(fault(&blob, 0), Fault::Missing);

    assert!(rig.link(blob.id(), Registry::start(b"other", true).target()).is_err());
    rig.link(blob.id(), Registry::start(&bytes, true).target()).unwrap();
    scan(&blob, &bytes, MIB);
    assert_eq!(rig.linked(blob.id()).unwrap().unwrap().repositories.len(), 2);
}

#[test]
fn a_registry_that_ignores_ranges_is_downloaded_from_once() {
    let (rig, bytes) = (Rig::new(16 * MIB), noise(1, 4 * MIB + 100));
    let blob = rig.open_blob(&Registry::start(&bytes, false).link(&rig)).unwrap();
    let start = Barrier::new(8);
    let read = |reader: usize| {
        start.wait();
        touch(&blob, &bytes, [reader * 7]);
    };
    let (_, fetched) = rig.cost(|| {
        thread::scope(|scope| (0..8).for_each(|reader| drop(scope.spawn(move || read(reader)))));
        scan(&blob, &bytes, MIB);
    });
    assert_eq!(fetched, bytes.len());

    let small = Rig::new(MIB);
    let blob = small.open_blob(&Registry::start(&bytes, false).link(&small)).unwrap();
    scan(&blob, &bytes, MIB);
    small.verify(blob.id()).unwrap();
    assert!(small.cache_space() <= MIB);
}

#[test]
fn verification_checks_the_digest_and_drops_what_was_cached_of_wrong_bytes() {
    for ranges in [true, false] {
        let (rig, bytes) = (Rig::new(8 * MIB), noise(1, MIB));
        let registry = Registry::start(&bytes, ranges);
        let blob = rig.open_blob(&registry.link(&rig)).unwrap();
        *registry.blob.lock() = noise(2, MIB).into();
        assert_eq!(blob.read_exact_at(&mut [0], 0).is_ok(), ranges);
        let error = rig.verify(blob.id()).unwrap_err();
        assert_eq!((error.fault(), error.blob()), (Some(Fault::Corrupt), Some(blob.id())));

        *registry.blob.lock() = bytes.clone().into();
        scan(&blob, &bytes, MIB);
    }
}
