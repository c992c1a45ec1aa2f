//! The certificate authority, as strict clients see it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use aenv_net::Authority;
use tokio::io::AsyncWriteExt;

use crate::internet::{accept, acceptor};
use crate::world::world;

/// These flags are the defaults from Python 3.13 on.
const PYTHON: &str = "
import socket, ssl, sys
context = ssl.create_default_context(cafile=sys.argv[1])
context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
raw = socket.create_connection(('127.0.0.1', 443))
print(context.wrap_socket(raw, server_hostname=sys.argv[2]).recv(2).decode())";

const NODE: &str = "
const ca = require('fs').readFileSync(process.argv[1]);
require('tls').connect({ host: '127.0.0.1', port: 443, servername: process.argv[2], ca })
  .on('data', (data) => console.log(String(data)));";

#[test]
fn python_and_node_accept_a_certificate_from_a_reloaded_authority() {
    world(async |world| {
        let reloaded = Authority::load_or_create(world.dir.path(), "node").unwrap();
        assert_eq!(reloaded.certificate_pem(), world.authority.certificate_pem());
        let tls = acceptor(&reloaded, &["*.sandbox.test", "127.0.0.1"]);
        accept(world.host.listen("127.0.0.1", 443), move |stream| {
            let handshake = tls.accept(stream);
            async {
                if let Ok(mut stream) = handshake.await {
                    let _ = stream.write_all(b"ok").await;
                    let _ = stream.shutdown().await;
                }
            }
        });
        let root = world.dir.path().join("node.crt");
        let root = root.to_str().unwrap();
        let python = |name| world.host.run("python3", &["-c", PYTHON, root, name]);
        assert_eq!(python("80-a.sandbox.test").unwrap(), "ok\n");
        assert_eq!(python("127.0.0.1").unwrap(), "ok\n");
        assert!(python("other.test").unwrap_err().contains("mismatch"));
        assert_eq!(world.host.run("node", &["-e", NODE, root, "a.sandbox.test"]).unwrap(), "ok\n");
    });
}

#[test]
fn the_key_is_private_and_a_broken_pair_is_reported_not_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let load = |name| Authority::load_or_create(dir.path(), name);
    let (key, pem) = (dir.path().join("a.key"), load("a").unwrap().certificate_pem().to_owned());
    assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(load("b").unwrap().issue(&[]).is_err());

    fs::rename(dir.path().join("b.key"), &key).unwrap();
    assert!(load("a").unwrap_err().to_string().contains("a.crt is damaged"));
    assert!(load("b").unwrap_err().to_string().contains("b.key"));
    assert_eq!(fs::read_to_string(dir.path().join("a.crt")).unwrap(), pem);
    assert!(load("../c").is_err());
}
