//! Overlaybd images: what their manifests say, how they are found, and what a push writes.

use std::fs;
use std::sync::Arc;

use aenv_image::{
    Destination, Image, ImageConfig, Outgoing, PullOptions, check_ext4, replay_journal,
};
use aenv_types::BlobId;
use serde_json::{Value, json};

use crate::daemon::Daemon;
use crate::fixture::{Layout, Tar, assert_says, digest, gzip, open, options, sh};
use crate::front::{path, reply, serve};
use crate::registry::{Registry, sample};

const NATIVE: &str = "application/vnd.containerd.overlaybd.native.v1+json";

fn note(layer: &mut Value, key: &str, value: &str) {
    layer["annotations"][format!("containerd.io/snapshot/overlaybd/{key}")] = value.into();
}

/// Three layers that are marked as blocks, and then edited.
fn marked(layout: &Layout, edit: impl FnOnce(&mut Value)) -> Value {
    layout.image(&[b"a".to_vec(), b"b".to_vec(), b"c".to_vec()], |_, layers| {
        for layer in layers.as_array_mut().unwrap() {
            note(layer, "blob-digest", layer["digest"].clone().as_str().unwrap());
        }
        edit(layers);
    })
}

async fn open_marked(
    layout: &Layout,
    edit: impl FnOnce(&mut Value),
) -> Result<Image, aenv_image::OpenError> {
    layout.tag(&[("latest", marked(layout, edit))]);
    open(&layout.source()).await
}

#[tokio::test]
async fn an_acceleration_layer_is_left_out_and_what_cannot_boot_is_refused() {
    let layout = Layout::empty();
    let image = open_marked(&layout, |layers| note(&mut layers[2], "acceleration-layer", "yes"))
        .await
        .unwrap();
    assert_eq!((image.is_overlaybd(), image.layers().len()), (true, 2));

    type Edit = fn(&mut Value);
    let cases: [(Edit, &str); 4] = [
        (|layers| note(&mut layers[2], "blob-fs-type", "erofs"), "hold `erofs`"),
        (|layers| layers[2]["annotations"] = Value::Null, "mixes overlaybd layers"),
        (|layers| layers[1]["size"] = 1.into(), "is not there as the image says"),
        (|layers| note(&mut layers[1], "turbo-oci/target-digest", "sha256:.."), "not a SHA-256"),
    ];
    for (edit, words) in cases {
        assert_says(open_marked(&layout, edit).await, words);
    }
}

#[tokio::test]
async fn a_turbo_image_is_converted_from_the_tars_that_it_indexes() {
    let tars = [
        Tar::default().file("a", "1").file("b", "2").end(),
        Tar::default().file(".wh.a", "").end(),
    ];
    let layout = Layout::of(&tars);
    let expected = layout.by_umoci();
    let image = open_marked(&layout, |layers| {
        note(&mut layers[1], "fastoci/target-digest", &digest(&gzip(&tars[0])));
        note(&mut layers[2], "turbo-oci/target-digest", &digest(&gzip(&tars[1])));
    });
    let (image, daemon) = (image.await.unwrap(), Daemon::start().await);
    assert!(!image.is_overlaybd());
    assert_eq!(daemon.describe(&daemon.stack(&image).await.unwrap()).await, expected);
}

#[tokio::test]
async fn the_last_readable_referrer_of_the_api_is_taken_unless_the_pull_is_pinned() {
    let layout = Layout::empty();
    let plain =
        layout.image(&[Tar::default().end()], |config, _| config["config"]["User"] = "me".into());
    let typed = |kind: &str, mut entry: Value| {
        entry["artifactType"] = kind.into();
        entry
    };
    let sound = typed(NATIVE, marked(&layout, |_| {}));
    let turbo =
        typed("turbo", marked(&layout, |layers| note(&mut layers[2], "acceleration-layer", "yes")));
    let forbidden = typed(
        NATIVE,
        marked(&layout, |layers| {
            layers[0] = layout.blob("tar", b"of another user");
            note(&mut layers[0], "version", "0.1.0");
        }),
    );
    let [subject, hidden] =
        [&plain, &forbidden].map(|entry| entry["digest"].as_str().unwrap().to_owned());
    let pinned = subject.clone();
    let host = serve(move |request| {
        let page = |header, entries: &[&Value]| {
            reply("200 OK", header, json!({"manifests": entries}).to_string().as_bytes())
        };
        let name = path(request).rsplit('/').next().unwrap().replace("latest", &subject);
        match name.as_str() {
            "second" => page("", &[&sound, &turbo, &forbidden]),
            _ if request.contains(&format!("/referrers/{subject}")) => {
                page("link: </second>; rel=\"next\"\r\n", &[])
            }
            _ if name == digest(b"of another user") => reply("403 Forbidden", "", b""),
            _ => fs::read(layout.blob_path(&name))
                .map_or(reply("404 No", "", b""), |blob| reply("200 OK", "", &blob)),
        }
    });

    let image = open(&format!("{host}/app")).await.unwrap();
    assert_eq!((image.is_overlaybd(), image.layers().len()), (true, 3));
    assert_eq!(image.layers()[0].digest, digest(&gzip(b"a")));
    assert_eq!(image.defaults().user.as_deref(), Some("me"));
    assert!(!open(&format!("{host}/app@{pinned}")).await.unwrap().is_overlaybd());
    let plain = PullOptions { plain: true, ..options() };
    assert!(
        !Image::open(&format!("{host}/app").parse().unwrap(), &plain).await.unwrap().is_overlaybd()
    );
    assert_says(open(&format!("{host}/app@{hidden}")).await, "denies anonymous access");
}

async fn push(daemon: &Daemon, name: &str, layers: &[BlobId], config: &ImageConfig) -> String {
    let (disks, disk_bytes) = (&daemon.disks, daemon.disk_bytes);
    let replay = replay_journal(disks, layers, disk_bytes).await.unwrap();
    let disk = Outgoing { layers, replay: replay.as_ref(), disk_bytes, config, subject: None };
    let destination = Destination::open(&name.parse().unwrap(), &options()).await.unwrap();
    destination.send(disks, disk, &(Arc::new(|_| {}) as _)).await.unwrap().to_string()
}

async fn link(daemon: &Daemon, image: &Image) -> Vec<BlobId> {
    let mut stack = Vec::new();
    for layer in image.layers() {
        stack.push(BlobId::random());
        daemon.disks.link(stack.last().unwrap(), image.remote(layer).unwrap()).await.unwrap();
    }
    stack
}

#[tokio::test]
async fn a_disk_that_was_only_flushed_is_pushed_clean_and_the_same_each_time() {
    let (registry, daemon) = (Registry::start(|_, _| {}), Daemon::start().await);
    let stack = daemon.pull(&sample().source()).await.unwrap();
    let (export, mount) = (
        daemon.disks.drive(&stack, daemon.disk_bytes).await.unwrap(),
        tempfile::tempdir().unwrap(),
    );
    // After this shutdown nothing more is written, so the new file is in the journal alone.
    let script = r#"unshare --mount sh -euc 'mount -o loop "$1" "$2"; echo journalled > "$2/new"; sync -f "$2"
        python3 -c "$3" "$2"; umount "$2"' sh "$@""#;
    let shutdown =
        "import fcntl, os, sys; fcntl.ioctl(os.open(sys.argv[1], 0), 0x8004587d, b'\\1\\0\\0\\0')";
    sh(script, &[&export.path(), &mount.path(), &shutdown]);
    assert!(sh(r#"dumpe2fs -h "$1""#, &[&export.path()]).contains("needs_recovery"));
    let stack = export.seal().await.unwrap();

    let mut config = open(&sample().source()).await.unwrap().config().clone();
    config.defaults.workdir = None;
    let name = push(&daemon, &format!("{}/first", registry.host), &stack, &config).await;
    assert_eq!(push(&daemon, &format!("{}/first", registry.host), &stack, &config).await, name);
    let image = open(&name).await.unwrap();
    assert_eq!(image.defaults(), config.defaults);

    // Its links go to another registry as they are.
    let (other, linked) = (Registry::start(|_, _| {}), link(&daemon, &image).await);
    let copy = open(&push(&daemon, &format!("{}/copy", other.host), &linked, &config).await)
        .await
        .unwrap();
    assert_eq!(copy.layers(), image.layers());
    drop(registry);
    let linked = link(&daemon, &copy).await;
    assert_eq!(
        daemon.inspect(&linked, r#"cat "$1/new"; ! dumpe2fs -h "$2" | grep needs_recovery"#).await,
        "journalled\n"
    );
    assert_says(check_ext4(&daemon.disks, &[], daemon.disk_bytes).await, "no known filesystem");
}
