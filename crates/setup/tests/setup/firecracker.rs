//! A release whose programs are scripts that tell their version.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use aenv_setup::firecracker::{Release, VERSION, bundle, find, install};
use sha2::{Digest, Sha256};

use crate::{assert_says, sh};

/// Writes the release's directory and returns its archive.
fn pack(dir: &Path, version: &str, programs: &str) -> Vec<u8> {
    let script = r#"cd "$1"; mkdir release-v$2-x86_64
        for name in $4; do
            file=release-v$2-x86_64/$(echo $name | tr A-Z a-z)-v$2-x86_64
            printf '#!/bin/sh\necho %s v%s\n' $name $3 >$file; chmod +x $file
        done
        for name in LICENSE NOTICE THIRD-PARTY; do echo $name >release-v$2-x86_64/$name; done
        tar -czf release.tgz release-*"#;
    sh(script, &[&dir, &VERSION, &version, &programs]);
    fs::read(dir.join("release.tgz")).unwrap()
}

fn serve(version: &str, programs: &str) -> impl Fn(&str) -> Release + use<> {
    let archive = pack(tempfile::tempdir().unwrap().path(), version, programs);
    let sha256 = hex::encode(Sha256::digest(&archive));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body, length) = match request[0].split(' ').nth(1).unwrap() {
                "/moved" => ("302 Found\r\nlocation: /whole", &[][..], 0),
                "/whole" => ("200 OK", &archive[..], archive.len()),
                "/cut" => ("200 OK", &archive[..100], archive.len()),
                "/other" => ("200 OK", &archive[..100], 100),
                _ => ("404 Not Found", &[][..], 0),
            };
            let head = format!(
                "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
            );
            stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    });
    move |path| Release { url: format!("http://{address}/{path}"), sha256: sha256.clone() }
}

#[tokio::test]
async fn a_release_behind_a_redirect_is_installed_and_then_found() {
    let dir = tempfile::tempdir().unwrap();
    let bin = dir.path().join("bin");
    let installed = install(&serve(VERSION, "Firecracker Jailer")("moved"), &bin).await.unwrap();
    assert_eq!((&installed.version[..], &installed.jailer), (VERSION, &bin.join("jailer")));
    assert_eq!(find(None, &bin).unwrap(), Some(installed));
    assert_eq!(sh(r#"ls -A "$1""#, &[&bin]), "firecracker\njailer\n");

    bundle(&serve(VERSION, "Firecracker Jailer")("whole"), &bin).await.unwrap();
    assert_eq!(sh(r#"cd "$1"; cat LICENSE NOTICE THIRD-PARTY"#, &[&bin]).lines().count(), 3);
}

#[tokio::test]
async fn a_bad_download_leaves_nothing() {
    let bin = tempfile::tempdir().unwrap();
    let good = serve(VERSION, "Firecracker Jailer");
    for (release, words) in [
        (good("other"), "the SHA-256 of"),
        (good("cut"), "cannot download"),
        (good("absent"), "404"),
        (serve(VERSION, "Jailer")("whole"), "it has no release-"),
        (serve("1.15.0", "Firecracker Jailer")("whole"), "is version 1.15.0"),
    ] {
        assert_says(install(&release, bin.path()).await, words);
        assert_eq!(fs::read_dir(bin.path()).unwrap().count(), 0);
    }
}

#[test]
fn an_unusable_binary_is_refused_if_named_and_otherwise_passed_over() {
    let look = |version, programs| {
        let dir = tempfile::tempdir().unwrap();
        pack(dir.path(), version, programs);
        let script = r#"cd "$1"; ln -s release-*/firecracker-* firecracker"#;
        sh(script, &[&dir.path()]);
        let home = dir.path().canonicalize().unwrap();
        let found = find(None, &home).unwrap().is_some_and(|found| found.binary.starts_with(&home));
        let named = find(Some(&home.join("firecracker")), Path::new("/nowhere"));
        assert_eq!(found, named.is_ok());
        named
    };
    assert_eq!(look("1.16.7", "Firecracker Jailer").unwrap().unwrap().version, "1.16.7");
    for version in ["1.160.0", "1.16.0"] {
        assert_says(look(version, "Firecracker Jailer"), "aenv needs 1.16.1 or a later 1.16.x");
    }
    assert_says(look(VERSION, "Firecracker"), "jailer is not beside it");
    assert_says(find(Some(Path::new("/bin/true")), Path::new("/")), "is not Firecracker");
    assert_says(find(Some(Path::new("/nowhere")), Path::new("/")), "No such file");
}
