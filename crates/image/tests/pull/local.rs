//! Layouts and archives.

use std::fs;

use serde_json::{Value, json};

use crate::daemon::Daemon;
use crate::fixture::{Layout, Tar, assert_says, digest, open, sh};

fn one_file() -> [Vec<u8>; 1] {
    [Tar::default().file("hello", "world").end()]
}

#[tokio::test]
async fn settings_apply_as_under_docker() {
    let defaults = async |settings: Value| {
        let layout = Layout::edited(&[], |config, _| config["config"] = settings);
        open(&layout.source()).await.unwrap().defaults()
    };
    let bare = defaults(json!({ "User": "", "WorkingDir": "", "Env": null })).await;
    assert_eq!((bare.user, bare.workdir.as_deref()), (None, Some("/")));
    assert!(bare.env["PATH"].ends_with(":/usr/bin:/sbin:/bin"));

    let env = ["A=1", "PATH=/opt", "A=x=y", "EMPTY=", "UNSET"];
    let full = defaults(json!({ "User": "1000:50", "WorkingDir": "app", "Env": env })).await;
    assert_eq!((full.user.as_deref(), full.workdir.as_deref()), (Some("1000:50"), Some("/app")));
    assert_eq!(json!(full.env), json!({ "A": "x=y", "EMPTY": "", "PATH": "/opt" }));
}

#[tokio::test]
async fn a_builder_gets_the_commands_of_an_image_in_either_form() {
    let settings =
        json!({ "Cmd": "run it", "Entrypoint": ["a", "b"], "Shell": null, "OnBuild": ["RUN x"] });
    let layout = Layout::edited(&[], |config, _| config["config"] = settings);
    let config = open(&layout.source()).await.unwrap().config().clone();
    let commands = json!([
        config.defaults.cmd,
        config.defaults.entrypoint,
        config.defaults.shell,
        config.defaults.on_build
    ]);
    assert_eq!(commands, json!([["run it"], ["a", "b"], [], ["RUN x"]]));
    assert!(fs::read_to_string(layout.path().join("index.json")).unwrap().contains(&config.digest));
}

#[tokio::test]
async fn a_layout_is_searched_by_tag_and_then_by_platform() {
    let layout = Layout::empty();
    let (both, foreign) = (layout.index(&["arm64", "amd64"]), layout.index(&["arm64", "s390x"]));
    layout.tag(&[("both", both), ("foreign", foreign)]);
    let tagged = async |tag| open(&format!("{}:{tag}", layout.source())).await;

    assert_eq!(tagged("both").await.unwrap().defaults().env["ARCH"], "amd64");
    assert_says(tagged("foreign").await, "only for: linux/arm64, linux/s390x");
    assert_says(tagged("other").await, "no image named `other`");
    assert!(open(&layout.source()).await.unwrap_err().hint().unwrap().ends_with("both, foreign"));
}

#[tokio::test]
async fn an_image_that_cannot_run_is_refused_when_opened() {
    type Edit = fn(&mut Value, &mut Value);
    let cases: [(Edit, &str); 6] = [
        (|config, _| config["architecture"] = "arm64".into(), "only for: linux/arm64"),
        (|config, _| config["rootfs"]["diff_ids"] = json!([]), "has 1 layers"),
        (|config, _| config["rootfs"] = 5.into(), "configuration is malformed"),
        (|_, layers| layers[0]["digest"] = "sha256:../../../etc".into(), "not a SHA-256 digest"),
        (|_, layers| layers[0]["mediaType"] = "x.tar+gzip+encrypted".into(), "not supported"),
        (
            |_, layers| {
                layers[0]["annotations"] =
                    json!({ "containerd.io/snapshot/overlaybd/blob-digest": digest(b"before") });
            },
            "compressed again",
        ),
    ];
    for (edit, words) in cases {
        assert_says(open(&Layout::edited(&one_file(), edit).source()).await, words);
    }
    assert_says(open("oci:/no/such/dir").await, "cannot read /no/such/dir");
    assert_says(open(&Layout::empty().source()).await, "not an OCI layout");
}

#[tokio::test]
async fn a_changed_blob_is_noticed() {
    let layout = Layout::of(&one_file());
    let image = open(&layout.source()).await.unwrap();
    let layer = layout.blob_path(&image.layers()[0].digest);
    fs::write(&layer, vec![0; fs::read(&layer).unwrap().len()]).unwrap();
    assert_says(image.fetch(0, |_| {}).await, "is corrupt: its digest is");
    fs::write(&layer, "short").unwrap();
    assert_says(image.fetch(0, |_| {}).await, "is corrupt: it has 5 bytes");
    sh(r#"rm "$1"; mkfifo "$1""#, &[&layer]);
    assert_says(image.fetch(0, |_| {}).await, "not a regular file");
    assert_says(image.fetch(1, |_| {}).await, "no layer 1");

    sh(r#"find "$1/blobs" -type f | xargs sed -i s/amd64/arm64/"#, &[&layout.path()]);
    assert_says(open(&layout.source()).await, "configuration is corrupt");
}

#[tokio::test]
async fn what_skopeo_saves_or_recompresses_gives_the_same_tree() {
    let [tar] = one_file();
    let layout = Layout::of(&[tar.clone(), Tar::default().dir("d").end(), tar.clone()]);
    let dir = tempfile::tempdir().unwrap();
    let script = r#"cd "$2"; skopeo copy -q "$1" docker-archive:saved.tar:team/app:1
        gzip -k saved.tar; head -c 3000 saved.tar >cut.tar
        skopeo copy -q --dest-compress-format zstd "$1" oci:zstd:latest"#;
    sh(script, &[&layout.source(), &dir.path()]);
    let (dir, daemon, expected) = (dir.path().display(), Daemon::start().await, layout.by_umoci());
    for source in [
        format!("docker-archive:{dir}/saved.tar"),
        format!("docker-archive:{dir}/saved.tar.gz:docker.io/team/app:1"),
        format!("oci:{dir}/zstd"),
    ] {
        let image = open(&source).await.unwrap();
        assert_eq!(image.layers()[2].diff_id, digest(&tar));
        assert_eq!(daemon.describe(&daemon.stack(&image).await.unwrap()).await, expected);
    }
    assert_says(open(&format!("docker-archive:{dir}/saved.tar:other")).await, "no image named");
    assert_says(open(&format!("docker-archive:{dir}/cut.tar")).await, "not an archive");
    assert_says(open(&format!("docker-archive:{dir}/zstd/index.json")).await, "not an archive");
}

#[tokio::test]
async fn an_archive_may_hold_compressed_layers_and_links_to_them() {
    let [tar] = one_file();
    let packed = crate::fixture::gzip(&tar);
    let blob = format!("blobs/sha256/{}", &digest(&packed)[7..]);
    let config = json!({ "rootfs": { "diff_ids": [digest(&tar), digest(&tar)] } });
    let manifest = json!([{ "Config": "c.json", "Layers": [blob, "old/layer.tar"] }]);
    let archive = Tar::default()
        .file(&blob, &packed)
        .symlink("old/layer.tar", &format!("../{blob}"))
        .file("c.json", config.to_string())
        .file("./manifest.json", manifest.to_string());
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, archive.end()).unwrap();

    let image = open(&format!("docker-archive:{}", file.path().display())).await.unwrap();
    assert_eq!(image.layers()[0].digest, digest(&packed));
    let daemon = Daemon::start().await;
    assert!(daemon.describe(&daemon.stack(&image).await.unwrap()).await.starts_with("b'hello'"));
}
