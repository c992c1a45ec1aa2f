//! Pulls from a real `docker-registry`.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use aenv_image::{Credentials, Image, PullOptions};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::daemon::Daemon;
use crate::fixture::{Layout, Tar, assert_says, noise, open, options, sh};

const PASSWORD: &str = "p:ä ss";

pub struct Registry {
    pub host: String,
    process: Child,
    dir: TempDir,
}

impl Registry {
    /// `configure` may put files in the directory that it is given, and edit the settings.
    pub fn start(configure: impl FnOnce(&str, &mut Value)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let storage = json!({ "filesystem": { "rootdirectory": dir.path().join("data") } });
        let mut config = json!({ "version": "0.1", "storage": storage, "http": { "addr": host } });
        configure(dir.path().to_str().unwrap(), &mut config);
        let path = dir.path().join("config.yml");
        fs::write(&path, config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(path).stdout(Stdio::null()).stderr(Stdio::null());
        let registry = Self { host, process: command.spawn().unwrap(), dir };
        let deadline = Instant::now() + Duration::from_secs(30);
        while TcpStream::connect(&registry.host).is_err() {
            assert!(Instant::now() < deadline, "the registry does not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        registry
    }

    /// Returns the image's name there.
    pub fn push(&self, layout: &Layout, name: &str, flags: &str) -> String {
        let name = format!("{}/{name}", self.host);
        let script =
            r#"skopeo copy -q --dest-tls-verify=false --dest-creds "$4" $3 "$1" "docker://$2""#;
        sh(script, &[&layout.source(), &name, &flags, &format!("me:{PASSWORD}")]);
        name
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub fn sample() -> Layout {
    let lower = Tar::default().file("a", noise(2_500_000)).file("b", "");
    Layout::of(&[lower.end(), Tar::default().file(".wh.b", "").end()])
}

pub fn login(username: &str, password: &str) -> PullOptions {
    let login = Credentials { username: username.to_owned(), password: password.to_owned() };
    PullOptions { credentials: Some(login), ..options() }
}

#[tokio::test]
async fn ocis_and_dockers_formats_give_umocis_tree() {
    let (registry, layout, daemon) = (Registry::start(|_, _| {}), sample(), Daemon::start().await);
    let expected = layout.by_umoci();
    for (name, flags) in [("a/docker:v1", "--format v2s2"), ("zstd", "--dest-compress-format zstd")]
    {
        let stack = daemon.pull(&registry.push(&layout, name, flags)).await.unwrap();
        assert_eq!(daemon.describe(&stack).await, expected);
    }
}

#[tokio::test]
async fn an_index_is_found_by_tag_or_by_digest() {
    let (registry, layout) = (Registry::start(|_, _| {}), Layout::empty());
    let index = layout.index(&["arm64", "amd64"]);
    layout.tag(&[("latest", index.clone())]);
    let name = registry.push(&layout, "multi", "--all");
    let list = registry.push(&layout, "list", "--all --format v2s2");
    for name in [&name, &list, &format!("{name}:unused@{}", index["digest"].as_str().unwrap())] {
        assert_eq!(open(name).await.unwrap().defaults().env["ARCH"], "amd64");
    }
    assert_says(open(&format!("{name}:typo")).await, "has no multi:typo");
    drop(registry);
    assert_says(open(&name).await, "Connection refused");
}

#[tokio::test]
async fn a_password_is_sent_when_asked_for_over_tls_with_any_certificate_on_loopback() {
    let registry = Registry::start(|dir, config| {
        sh(r#"htpasswd -Bbc "$1/users" me "$2""#, &[&dir, &PASSWORD]);
        config["auth"] = json!({ "htpasswd": { "realm": "test", "path": format!("{dir}/users") } });
        let made = rcgen::generate_simple_self_signed(["registry.test".to_owned()]).unwrap();
        let (certificate, key) = (format!("{dir}/cert.pem"), format!("{dir}/key.pem"));
        fs::write(&certificate, made.cert.pem()).unwrap();
        fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        config["http"]["tls"] = json!({ "certificate": certificate, "key": key });
    });
    let name = registry.push(&sample(), "private", "");
    let source = name.parse().unwrap();

    assert!(open(&name).await.unwrap_err().hint().unwrap().contains("docker login 127.0.0.1:"));
    assert_says(Image::open(&source, &login("me", "wrong")).await, "denies the user `me` access");
    let image = Image::open(&source, &login("me", PASSWORD)).await.unwrap();
    let fetched = AtomicU64::new(0);
    image.fetch(0, |bytes| fetched.store(bytes, Ordering::Relaxed)).await.unwrap();
    assert_eq!(fetched.into_inner(), image.layers()[0].size);
}

#[tokio::test]
async fn a_blob_that_rots_in_the_registry_is_noticed_and_nothing_is_kept() {
    let (registry, scratch) = (Registry::start(|_, _| {}), tempfile::tempdir().unwrap());
    let source = registry.push(&sample(), "rotten", "").parse().unwrap();
    let mut options = options();
    options.scratch.dir = scratch.path().to_owned();
    let image = Image::open(&source, &options).await.unwrap();
    let script = r#"printf rot | dd conv=notrunc status=none of="$(find "$1" -size +1M)""#;
    sh(script, &[&registry.dir.path()]);
    assert_says(image.fetch(0, |_| {}).await, "is corrupt: its digest is");
    let _held = image.fetch(1, |_| {}).await.unwrap();
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

/// The IPv4-mapped form reaches the same socket, and does not count as loopback.
#[tokio::test]
async fn plain_http_is_refused_unless_the_host_is_listed() {
    let registry = Registry::start(|_, _| {});
    let name = registry.push(&sample(), "app", "").replace("127.0.0.1", "[::ffff:7f00:1]");
    let host = name.strip_suffix("/app").unwrap().to_owned();

    let hint = open(&name).await.unwrap_err().hint().unwrap();
    assert!(hint.contains(&format!("--insecure-registry {host}")), "{hint}");
    let mut listed = options();
    listed.registries.insecure.push(host);
    assert_eq!(Image::open(&name.parse().unwrap(), &listed).await.unwrap().layers().len(), 2);
}
