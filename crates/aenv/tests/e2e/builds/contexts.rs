//! Contexts and requests that must be refused, all without a boot.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use aenv_client::Method;
use aenv_harness::Server;
use aenv_types::build::MOST_CONTEXT_FILES;
use futures_util::stream;
use serde_json::json;
use tar::{EntryType, Header};

use super::{outcome, write};

/// The header alone, with a name that the `tar` crate would not write.
fn entry(kind: EntryType, name: &str, target: &str, size: u64) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(target).unwrap();
    header.set_entry_type(kind);
    header.set_mode(0o644);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

#[tokio::test]
async fn a_context_that_points_outside_or_is_too_large_is_refused() {
    let (server, outside) = (Server::start().await, tempfile::tempdir().unwrap());
    let place = outside.path().to_str().unwrap();
    let file = |name: &str| entry(EntryType::Regular, name, "", 0);
    let climbing = file(&format!("../../../../../../..{place}/file"));
    // The directories that a name implies count too.
    let many =
        (0..=MOST_CONTEXT_FILES / 10).flat_map(|n| file(&format!("{n:06}{}", "/a".repeat(9))));
    let cases = [
        (many.collect(), "more than 500000 files"),
        (climbing.clone(), "points outside"),
        ([entry(EntryType::Symlink, "a", place, 0), file("a/file")].concat(), "both a directory"),
        (entry(EntryType::Link, "a", &format!("{place}/file"), 0), "hard link to nothing"),
        (entry(EntryType::Regular, "a", "", 1 << 50), "more than 16 GiB"),
        (entry(EntryType::Regular, "a", "", 10), "not a whole"),
        (
            [entry(EntryType::GNULongName, "a", "", 1 << 40), vec![b'a'; 300 << 10]].concat(),
            "too long",
        ),
    ];
    for (tar, problem) in cases {
        let error = server.send_context("abc", stream::iter([Ok(tar.into())])).await.unwrap_err();
        assert!(error.message().contains(problem), "{error:?}");
    }
    assert!(!server.has_context("abc").await.unwrap());

    let context = tempfile::tempdir().unwrap();
    write(outside.path(), &[("private", "")]);
    symlink(outside.path(), context.path().join("link")).unwrap();
    fs::write(context.path().join("bad.tar"), [climbing, vec![0; 1024]].concat()).unwrap();
    let refusal = |step: &str| {
        write(context.path(), &[("Dockerfile", &format!("FROM tiny\n{step}"))]);
        let (succeeded, _, notes) =
            outcome(server.cli().args(["build", "--name=app"]).arg(context.path()));
        assert!(!succeeded, "{notes}");
        notes
    };
    for step in ["COPY link/private /", &format!("COPY ../../../..{place}/private /")] {
        assert!(refusal(step).contains("is not in the context"));
    }
    assert!(refusal("ADD bad.tar /").contains("points outside"));
    assert!(refusal("\nCOPY one").contains("Dockerfile: line 3: COPY needs"));
    File::create(context.path().join("huge")).unwrap().set_len(17 << 30).unwrap();
    assert!(refusal("COPY . /").contains("more than 16 GiB"));
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);

    let (_, link) = server.request(Method::GET, "/templates/app/files/abc", None).await.unwrap();
    let signed = link["url"].as_str().unwrap().strip_prefix(server.url()).unwrap();
    let forged =
        server.request(Method::PUT, &signed.replace("/abc?", "/abd?"), Some(&json!({}))).await;
    assert!(forged.unwrap_err().message().contains("signature"));
}
