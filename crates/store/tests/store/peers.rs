//! Stores that read one shared store together, over real TLS.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use aenv_store::{CHUNK, Fault, Store, packed};
use aenv_types::peers::{Call, Membership, Peer, Portion, encode_answer};
use aenv_types::{BlobId, NodeId};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tempfile::TempDir;

use crate::rig::*;

type Answer = Result<Vec<u8>, String>;

struct Cluster {
    writer: Rig,
    membership: Membership,
    tls: Arc<ServerConfig>,
}

impl Cluster {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let (key, params) = (KeyPair::generate().unwrap(), CertificateParams::new(["node".into()]));
        let certificate = params.unwrap().signed_by(&key, &issuer).unwrap();
        let membership = Membership {
            node: NodeId::random(),
            authority: issuer.pem(),
            certificate: certificate.pem(),
            key: key.serialize_pem(),
            server_name: "node".into(),
        };
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            );
        Self { writer: Rig::new(16 * MIB), membership, tls: tls.unwrap().into() }
    }

    fn node(&self) -> Rig {
        Rig::with(TempDir::new().unwrap(), self.writer.shared.clone(), 64 * MIB)
    }

    fn listen(&self, answer: impl Fn(BlobId, Portion) -> Answer + Send + Sync + 'static) -> Peer {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (tls, answer) = (Arc::clone(&self.tls), Arc::new(answer));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                socket.set_nodelay(true).unwrap();
                let stream = StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket);
                let answer = Arc::clone(&answer);
                thread::spawn(move || converse(BufReader::new(stream), &*answer));
            }
        });
        Peer { id: NodeId::random(), address }
    }

    fn honest(&self, store: &Store) -> Peer {
        let store = store.clone();
        self.listen(move |id, portion| store.serve(&id, portion).map_err(|error| error.to_string()))
    }

    fn join(&self, store: &Store, node: &NodeId, live: &[Peer]) {
        let membership = Membership { node: node.clone(), ..self.membership.clone() };
        store.set_peers(membership, live.to_vec()).unwrap();
    }

    /// So many nodes at the peer's address that it is the home of nearly everything.
    fn beside(&self, store: &Store, peer: &Peer, count: usize) {
        let alias = |_| Peer { id: NodeId::random(), ..peer.clone() };
        self.join(store, &NodeId::random(), &Vec::from_iter((0..count).map(alias)));
    }
}

fn converse(
    mut stream: BufReader<impl Read + Write>,
    answer: &dyn Fn(BlobId, Portion) -> Answer,
) -> io::Result<()> {
    loop {
        let (mut line, mut body) = (String::new(), Vec::new());
        while line != "\r\n" {
            line.clear();
            if stream.read_line(&mut line)? == 0 {
                return Ok(());
            }
            if let Some(length) = line.strip_prefix("content-length:") {
                body.resize(length.trim().parse().unwrap(), 0);
            }
        }
        stream.read_exact(&mut body)?;
        let Call::Read(id, portion) = serde_json::from_slice(&body)? else { panic!() };
        let bytes = encode_answer(answer(id, portion));
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", bytes.len());
        stream.get_mut().write_all(&[head.as_bytes(), &bytes].concat())?;
        stream.get_mut().flush()?;
    }
}

/// Each node knows the peers that `knows` picks. Gives the copies that they read from the store.
fn copies_read(knows: impl Fn(usize, &[Peer]) -> Vec<Peer>) -> f64 {
    let (cluster, bytes) = (Cluster::new(), mixed(1, 24 * MIB + 5));
    let id = cluster.writer.uploaded(&bytes);
    let nodes = [(); 4].map(|()| cluster.node());
    let live = Vec::from_iter(nodes.iter().map(|node| cluster.honest(node)));
    for (at, node) in nodes.iter().enumerate() {
        cluster.join(node, &live[at].id, &knows(at, &live));
    }
    thread::scope(|scope| {
        for node in &nodes {
            scope.spawn(|| scan(&node.open_blob(&id).unwrap(), &bytes, 3 * MIB));
        }
    });
    let fetched: u64 = nodes.iter().map(|node| node.usage().unwrap().fetched_bytes).sum();
    fetched as f64 / cluster.writer.object(&id).metadata().unwrap().len() as f64
}

#[test]
fn nodes_that_read_a_blob_together_read_it_from_the_store_once() {
    let copies = copies_read(|_, live| live.to_vec());
    assert!((1.0..1.05).contains(&copies), "{copies}");
}

#[test]
fn nodes_that_disagree_on_who_is_alive_do_not_wait_for_each_other() {
    let start = Instant::now();
    let copies = copies_read(|at, live| vec![live[(at + 1) % 4].clone()]);
    assert!(copies < 2.5 && start.elapsed() < Duration::from_secs(20), "{copies}");
}

#[test]
fn a_peer_that_lies_is_not_believed() {
    let (cluster, bytes) = (Cluster::new(), noise(1, 3 * MIB));
    let id = cluster.writer.uploaded(&bytes);
    let tail_length = 8 * bytes.len() / CHUNK + 20;
    // Another blob of the same size under the same id, whose checksums are all in order.
    let forged = packed::pack(&id, &noise(2, bytes.len())).unwrap();
    let forger = cluster.listen(move |_, portion| match portion {
        Portion::Tail => Ok(forged[forged.len() - tail_length..].to_vec()),
        Portion::Chunks(chunks) => {
            Ok(forged[chunks.start as usize * CHUNK..chunks.end as usize * CHUNK].to_vec())
        }
    });
    let damaging = |damage: fn(&mut Vec<u8>)| {
        let store = Store::clone(&cluster.writer);
        cluster.listen(move |id, portion| {
            let mut bytes = store.serve(&id, portion).unwrap();
            damage(&mut bytes);
            Ok(bytes)
        })
    };
    let flips = damaging(|bytes| *bytes.last_mut().unwrap() ^= 1);
    let cuts = damaging(|bytes| bytes.truncate(bytes.len() / 2));
    let floods = damaging(|bytes| bytes.resize(8 * MIB, 0));
    for liar in [forger, flips, cuts, floods] {
        let node = cluster.node();
        cluster.beside(&node, &liar, 100);
        scan(&node.open_blob(&id).unwrap(), &bytes, MIB);
        assert_eq!(node.usage().unwrap().peer_bytes, 0);
    }
}

#[test]
fn a_silent_or_dead_peer_costs_one_bounded_wait() {
    let (mut cluster, bytes) = (Cluster::new(), noise(1, 32 * MIB));
    let id = cluster.writer.uploaded(&bytes);
    cluster.writer.shared.patience = Duration::from_secs(5);
    let silent = cluster.listen(|_, _| {
        loop {
            thread::park();
        }
    });
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    for peer in [silent, Peer { id: NodeId::random(), address }] {
        let node = cluster.node();
        cluster.beside(&node, &peer, 1);
        let start = Instant::now();
        touch(&node.open_blob(&id).unwrap(), &bytes, (0..32).map(|stripe| stripe * 16));
        // It is the home of about 16 stripes, and each wait is half a second.
        assert!(start.elapsed() < Duration::from_secs(3), "{:?}", start.elapsed());
    }
}

#[test]
fn a_server_of_another_cluster_is_not_read() {
    let (cluster, bytes) = (Cluster::new(), noise(1, 2 * MIB));
    let id = cluster.writer.uploaded(&bytes);
    for (listener, trusted) in [(&cluster, true), (&Cluster::new(), false)] {
        let node = cluster.node();
        cluster.beside(&node, &listener.honest(&cluster.writer), 1000);
        scan(&node.open_blob(&id).unwrap(), &bytes, MIB);
        assert_eq!(node.usage().unwrap().peer_bytes > 0, trusted);
    }
}

#[test]
fn a_peer_is_refused_chunks_that_a_blob_does_not_have() {
    let rig = Rig::new(16 * MIB);
    let id = rig.uploaded(&noise(1, 2 * MIB));
    for chunks in [0..0, 0..17, 31..33, u64::MAX - 1..u64::MAX] {
        let refusal = rig.serve(&id, Portion::Chunks(chunks)).unwrap_err();
        assert_eq!(refusal.fault(), Some(Fault::Corrupt));
    }
    assert_eq!(rig.cached().unwrap(), std::slice::from_ref(&id));
    rig.evict(&[id]).unwrap();
    assert_eq!(rig.cached().unwrap(), []);
}
