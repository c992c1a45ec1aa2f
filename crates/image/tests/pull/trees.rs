//! A converted image holds the tree that umoci unpacks.

use std::fs;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tar::EntryType;

use crate::daemon::Daemon;
use crate::fixture::{Layout, Tar, noise, sh};

/// Returns the tree's description.
async fn assert_equals_umoci(tars: &[Vec<u8>]) -> String {
    let (daemon, layout) = (Daemon::start().await, Layout::of(tars));
    let stack = daemon.pull(&layout.source()).await.unwrap();
    assert_eq!(stack.len(), tars.len() + 1);
    let (ours, theirs) = (daemon.describe(&stack).await, layout.by_umoci());
    ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
    assert_eq!(ours, theirs);
    ours
}

fn names(description: &str) -> Vec<&str> {
    description.lines().map(|line| line.split('\'').nth(1).unwrap()).collect()
}

#[tokio::test]
async fn every_kind_of_file_keeps_its_owner_mode_times_and_attributes() {
    // CAP_DAC_OVERRIDE and CAP_FOWNER make a newline.
    let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
    let acl_entry = |tag, id| [tag, 0, 7, 0, id, 0, 0, 0];
    let acl = [(1, 0), (2, 42), (4, 0), (0x10, 0), (0x20, 0)].map(|(tag, id)| acl_entry(tag, id));
    let acl = [&[2, 0, 0, 0], acl.as_flattened()].concat();
    let long = format!("{0}/{0}/é {0}", "n".repeat(250));
    let lower = Tar::default()
        .dir("./")
        .with("SCHILY.xattr.user.old", "gone")
        .dir("bin/")
        .with("uid", "3000000")
        .with("gid", "42")
        .with("SCHILY.xattr.security.capability", capability)
        .with("SCHILY.xattr.user.note", "two\nlines")
        .with("SCHILY.xattr.com.apple.quarantine", "dropped")
        .entry(EntryType::Regular, "bin/ping", 0o6755, b"ping")
        .link("bin/pong", "/bin/ping")
        .with("uid", "7")
        .with("SCHILY.xattr.trusted.mark", "on a link")
        .symlink("bin/sh", &long)
        .link("bin/sh2", "bin/sh")
        .entry(EntryType::Directory, "tmp", 0o1777, &[])
        .entry(EntryType::Char, "tmp/char", 0o620, &[])
        .entry(EntryType::Block, "tmp/block", 0o660, &[])
        .entry(EntryType::Fifo, "tmp/fifo", 0o600, &[])
        .with("mtime", "1234567890.123456789")
        .file("tmp/big", noise(3_000_001))
        .with("mtime", "-1.25")
        .entry(EntryType::Regular, "tmp/locked", 0, &[])
        .with("gid", "50")
        .with("SCHILY.xattr.system.posix_acl_default", acl)
        .entry(EntryType::Directory, "shared", 0o2775, &[])
        .file("shared/inherits-nothing", "")
        .file(&long, "long");
    let upper = Tar::default()
        .with("SCHILY.xattr.user.new", "here")
        .entry(EntryType::Directory, "bin", 0o750, &[])
        .link("tmp/across-layers", "bin/ping")
        .file("bin/pong", "no longer linked");
    let tree = assert_equals_umoci(&[lower.end(), upper.end()]).await;
    assert!(tree.contains("0o106755 3000000 42") && tree.contains("security.capability"), "{tree}");
}

#[tokio::test]
async fn whiteouts_hide_only_lower_layers_wherever_they_stand() {
    let mut lower = Tar::default().file("gone", "").file("kept", "");
    for dir in ["early", "late", "tree", "again"] {
        lower = lower.dir(dir).file(&format!("{dir}/old"), "");
        lower = lower.dir(&format!("{dir}/sub")).file(&format!("{dir}/sub/old"), "");
    }
    let upper = Tar::default()
        .file(".wh.gone", "")
        .file(".wh.tree", "")
        .file("nowhere/.wh.nothing", "")
        .file("kept/.wh.nothing", "")
        .file("early/.wh..wh..opq", "")
        .file("early/new", "")
        .file("late/new", "")
        .file("late/sub/new", "")
        .file("late/.wh..wh..opq", "")
        .file("again/new", "")
        .file(".wh.again", "")
        // umoci leaves the time of a removal on these.
        .dir("late/sub")
        .dir("again");
    let tree = assert_equals_umoci(&[lower.end(), upper.end()]).await;
    let expected = "again again/new early early/new kept late late/new late/sub late/sub/new";
    assert_eq!(names(&tree).join(" "), expected);
}

#[tokio::test]
async fn an_opaque_root_hides_everything_and_the_filesystem_stays_sound() {
    let lower = Tar::default().dir("a").file("a/b", "");
    let upper = Tar::default().file("c", "").file(".wh..wh..opq", "");
    assert_eq!(names(&assert_equals_umoci(&[lower.end(), upper.end()]).await), ["c"]);
}

#[tokio::test]
async fn any_type_replaces_any_other() {
    let kinds: [fn(Tar, &str) -> Tar; 5] = [
        |tar, name| tar.file(name, name),
        |tar, name| tar.dir(name).file(&format!("{name}/child"), ""),
        |tar, name| tar.symlink(name, "target"),
        |tar, name| tar.link(name, "target/file"),
        |tar, name| tar.entry(EntryType::Fifo, name, 0o600, &[]),
    ];
    let (mut lower, mut upper) =
        (Tar::default().dir("target").file("target/file", ""), Tar::default());
    for (from, old) in kinds.iter().enumerate() {
        for (to, new) in kinds.iter().enumerate() {
            lower = old(lower, &format!("{from}-{to}"));
            upper = new(upper, &format!("{from}-{to}"));
        }
    }
    assert_equals_umoci(&[lower.end(), upper.end()]).await;
}

#[tokio::test]
async fn links_and_dots_lead_only_to_places_inside_the_image() {
    let outside = tempfile::tempdir().unwrap();
    fs::write(outside.path().join("victim"), "intact").unwrap();
    let there = outside.path().to_str().unwrap();
    let lower = Tar::default()
        .dir("usr")
        .dir("usr/lib")
        .file("usr/lib/old", "")
        .symlink("lib", "usr/lib")
        .symlink("absolute", there)
        .symlink("climbing", &format!("../../../..{there}"))
        .symlink("direct", &format!("{there}/victim"))
        .symlink("usr/dangling", "made/on/demand");
    let upper = Tar::default()
        .file("lib/new", "")
        .file("usr/lib/.wh..wh..opq", "")
        .file("absolute/.wh.victim", "")
        .file("absolute/a", "")
        .file("climbing/b", "")
        .file(&format!("../../..{there}/c"), "")
        .file(&format!("{there}/d"), "")
        .link("linked", "climbing/a")
        .file("direct", "replaces the link")
        .file("usr/dangling/e", "")
        .dir("usr");
    let tree = assert_equals_umoci(&[lower.end(), upper.end()]).await;
    assert!(names(&tree).contains(&"usr/lib/new") && !names(&tree).contains(&"usr/lib/old"));
    assert_eq!(sh(r#"cd "$1"; ls -A; cat victim"#, &[&there]), "victim\nintact");
}

#[tokio::test]
async fn what_gnu_tar_writes_is_read_with_its_long_names_and_holes() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"cd "$1"; long=$(printf '%0120d' 0); mkdir -p tree/$long; cd tree
        for n in $(seq 60); do echo $n | dd of=$long/holes bs=64K seek=$n status=none; done
        truncate -s 8M $long/holes; truncate -s 1M all-hole; ln -s $long/holes link
        pack() { name=$1; shift
            tar -cf ../$name --transform "s,^\.,$name," --sparse --mtime=@-86400 "$@" .; }
        pack gnu --format=gnu --owner=:3000000
        for version in 0.0 0.1 1.0; do pack $version --format=posix --sparse-version=$version; done"#;
    sh(script, &[&dir.path()]);
    let tars = ["gnu", "0.0", "0.1", "1.0"].map(|name| fs::read(dir.path().join(name)).unwrap());

    // umoci refuses GNU's own sparse entries, so GNU tar is the judge.
    let daemon = Daemon::start().await;
    let stack = daemon.pull(&Layout::of(&tars).source()).await.unwrap();
    let unpack = r#"cd "$1"; mkdir out; for tar in gnu 0.0 0.1 1.0; do tar -xf $tar -C out; done
        python3 -c "$2" out"#;
    assert_eq!(
        daemon.describe(&stack).await,
        sh(unpack, &[&dir.path(), &include_str!("describe.py")])
    );
    assert!(stack[1..].iter().all(|layer| daemon.size_of(layer) < 1 << 20));
    assert_equals_umoci(&tars[1..]).await;
}

#[tokio::test]
async fn random_layers_over_a_few_names_give_umocis_tree() {
    let path = prop::collection::vec(prop::sample::select(&["a", "b", "c"][..]), 1..4);
    let layers = prop::collection::vec(prop::collection::vec((path, 0..6), 150), 4);
    let layers = layers.new_tree(&mut TestRunner::deterministic()).unwrap().current();
    let tars = layers.iter().map(|entries| {
        let mut tar = Tar::default();
        for (position, (parts, kind)) in entries.iter().enumerate() {
            let (name, above) = parts.split_last().unwrap();
            let mut dirs = vec![format!("case{}", position % 20)];
            above.iter().for_each(|part| dirs.push(format!("{}/{part}", dirs.last().unwrap())));
            let dir = dirs.last().unwrap();
            tar = dirs.iter().fold(tar, |tar, dir| tar.dir(dir));
            tar = match kind {
                0 => tar.dir(&format!("{dir}/{name}")),
                1 => tar.symlink(&format!("{dir}/{name}"), "../a"),
                2 => tar.file(&format!("{dir}/.wh.{name}"), ""),
                3 => tar.file(&format!("{dir}/.wh..wh..opq"), ""),
                _ => tar.file(&format!("{dir}/{name}"), position.to_string()),
            };
        }
        tar.end()
    });
    let layout = Layout::of(&tars.collect::<Vec<_>>());
    let daemon = Daemon::start().await;
    let ours = daemon.describe(&daemon.pull(&layout.source()).await.unwrap()).await;
    let theirs = layout.by_umoci();
    assert_eq!(names(&ours), names(&theirs));
    assert!(names(&ours).len() > 60);
    // umoci leaves the time of the unpacking on a directory below an opaque one.
    let timeless = |(_, theirs): &(&str, &str)| !theirs.ends_with(" now");
    ours.lines().zip(theirs.lines()).filter(timeless).for_each(|(a, b)| assert_eq!(a, b));
}
