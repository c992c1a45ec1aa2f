//! Calls that Linux's own client never makes. The tests on real guests cover those that it does.

use std::fs;
use std::os::unix::fs::symlink;

use aenv_types::SandboxId;
use proptest::prelude::*;

use super::xdr::{Reader, Writer};
use super::{Service, rpc};
use crate::tests::{Fixture, seeded};

const GETATTR: u32 = 1;
const SETATTR: u32 = 2;
const LOOKUP: u32 = 3;
const READ: u32 = 6;
const MKNOD: u32 = 11;
const REMOVE: u32 = 12;
const RENAME: u32 = 14;
const LINK: u32 = 15;

const PERM: u32 = 1;
const NOENT: u32 = 2;
const ACCES: u32 = 13;
const XDEV: u32 = 18;
const NOTDIR: u32 = 20;
const INVAL: u32 = 22;
const STALE: u32 = 70;

struct Client(Service);

impl Client {
    fn of(f: &Fixture, sandbox: &SandboxId) -> Self {
        Self(Service::new(&f.volumes, sandbox, std::slice::from_ref(&f.volume.id), None).unwrap())
    }

    /// As root, and always with the same xid. The arguments are `opaques` and then `words`.
    fn send(&self, program: u32, procedure: u32, opaques: &[&[u8]], words: &[u32]) -> Vec<u8> {
        let (mut call, mut reply) = (Writer::default(), Writer::default());
        call.u32(1).u32(0).u32(2).u32(program).u32(3).u32(procedure);
        call.u32(1).bytes(&[0; 20]).u32(0).bytes(&[]);
        opaques.iter().for_each(|bytes| _ = call.bytes(bytes));
        words.iter().for_each(|&word| _ = call.u32(word));
        rpc::answer(&self.0, &call.0, &mut reply).unwrap();
        reply.0.split_off(24)
    }

    fn status(&self, procedure: u32, opaques: &[&[u8]], words: &[u32]) -> u32 {
        Reader(&self.send(rpc::NFS, procedure, opaques, words)).u32().unwrap()
    }

    fn handle(&self, program: u32, procedure: u32, opaques: &[&[u8]]) -> Result<Vec<u8>, u32> {
        let reply = self.send(program, procedure, opaques, &[]);
        let mut reply = Reader(&reply);
        match reply.u32().unwrap() {
            0 => Ok(reply.bytes().unwrap().to_vec()),
            status => Err(status),
        }
    }

    fn mount(&self, id: impl std::fmt::Display) -> Result<Vec<u8>, u32> {
        self.handle(rpc::MOUNT, 1, &[format!("/{id}").as_bytes()])
    }

    fn look_up(&self, dir: &[u8], name: &str) -> Result<Vec<u8>, u32> {
        self.handle(rpc::NFS, LOOKUP, &[dir, name.as_bytes()])
    }
}

fn mounted() -> (Fixture, Client, Vec<u8>) {
    let f = Fixture::new();
    fs::write(f.root.join("file"), "text").unwrap();
    let client = Client::of(&f, &SandboxId::random());
    let root = client.mount(&f.volume.id).unwrap();
    (f, client, root)
}

#[test]
fn no_name_and_no_symlink_leads_out_of_the_volume() {
    let (f, client, root) = mounted();
    symlink(&f.outside, f.root.join("dir")).unwrap();
    symlink(f.outside.join("secret"), f.root.join("link")).unwrap();
    for name in ["..", "../key", "/", "dir/secret", "file\0"] {
        assert_eq!(client.look_up(&root, name), Err(ACCES), "{name}");
    }
    let [dir, link] = ["dir", "link"].map(|name| client.look_up(&root, name).unwrap());
    assert_eq!(client.look_up(&dir, "secret"), Err(NOTDIR));
    assert_eq!(client.status(READ, &[&link], &[0, 0, 100]), INVAL);
    assert_eq!(client.status(SETATTR, &[&link], &[0, 0, 0, 1, 0, 0, 0, 0, 0]), INVAL);
    assert_eq!(client.status(SETATTR, &[&link], &[1, 0o777, 1, 7, 0, 0, 0, 2, 5, 0, 0]), 0);
    assert_eq!(client.status(LINK, &[&link, &root, b"hard"], &[]), 0);
    assert!(f.root.join("hard").is_symlink());
    f.assert_outside_is_untouched();
    let modified = fs::metadata(f.outside.join("secret")).unwrap().modified().unwrap();
    assert!(modified.elapsed().unwrap().as_secs() < 3600);
}

#[test]
fn a_handle_with_any_byte_changed_opens_nothing() {
    let (_f, client, root) = mounted();
    let file = client.look_up(&root, "file").unwrap();
    assert_eq!(client.status(GETATTR, &[&file], &[]), 0);
    for at in 0..file.len() {
        let mut changed = file.clone();
        changed[at] ^= 1;
        assert_eq!(client.status(GETATTR, &[&changed], &[]), STALE);
        assert_eq!(client.status(GETATTR, &[&file[..at]], &[]), STALE);
    }
}

#[test]
fn a_guest_reaches_only_its_own_volumes_and_cannot_join_them() {
    let (f, one, root) = mounted();
    let ids = [f.volume.id.clone(), f.volumes.create().unwrap()];
    let both = Client(Service::new(&f.volumes, &SandboxId::random(), &ids, None).unwrap());
    let other = both.mount(&ids[1]).unwrap();
    assert_eq!(one.mount(&ids[1]), Err(NOENT));
    assert_eq!(one.status(GETATTR, &[&other], &[]), STALE);

    let file = both.look_up(&root, "file").unwrap();
    assert_eq!(both.status(RENAME, &[&root, b"file", &other, b"file"], &[]), XDEV);
    assert_eq!(both.status(LINK, &[&file, &other, b"file"], &[]), XDEV);
}

#[test]
fn a_device_is_refused_and_a_fifo_is_never_opened() {
    let (f, client, root) = mounted();
    for device in [3, 4] {
        assert_eq!(
            client.status(MKNOD, &[&root, b"node"], &[device, 0, 0, 0, 0, 0, 0, 1, 3]),
            PERM
        );
    }
    assert!(!f.root.join("node").exists());
    assert_eq!(client.status(MKNOD, &[&root, b"fifo"], &[7, 0, 0, 0, 0, 0, 0]), 0);
    let fifo = client.look_up(&root, "fifo").unwrap();
    assert_eq!(client.status(READ, &[&fifo], &[0, 0, 100]), INVAL);
}

#[test]
fn a_call_repeated_after_a_resume_gets_its_first_answer() {
    let (f, _, root) = mounted();
    let remove = |sandbox| Client::of(&f, sandbox).status(REMOVE, &[&root, b"file"], &[]);
    let (sandbox, other) = (SandboxId::random(), SandboxId::random());
    assert_eq!([remove(&sandbox), remove(&sandbox), remove(&other)], [0, 0, NOENT]);
}

#[test]
fn a_record_cannot_claim_memory() {
    let mut record = Vec::new();
    assert!(rpc::receive(&mut &[0xff; 4][..], &mut record).is_err());
    assert_eq!(record.capacity(), 0);
    let fragments = [&[0, 1, 0, 0][..], &[0; 1 << 16]].concat().repeat(100);
    assert!(rpc::receive(&mut &fragments[..], &mut record).is_err());
    assert!(record.len() < 1 << 20);
}

#[test]
fn any_arguments_get_a_bounded_answer() {
    let (f, client, root) = mounted();
    let handles = [client.look_up(&root, "file").unwrap(), root];
    let word = prop_oneof![3 => 0..3_u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    let config = ProptestConfig { cases: 2000, ..seeded() };
    proptest!(config, |(procedure in 0..24_u32, at in 0..2_usize, opaques in 1..3_usize,
                        words in prop::collection::vec(word, 0..16))| {
        let reply = client.send(rpc::NFS, procedure, &[&handles[at][..], b"name"][..opaques], &words);
        prop_assert!(reply.len() < 1 << 20 && reply.len().is_multiple_of(4));
    });
    f.assert_outside_is_untouched();
}
