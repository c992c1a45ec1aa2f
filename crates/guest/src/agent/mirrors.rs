//! Points package managers at the operator's mirrors, and takes that back.
//!
//! Files do it, as `sudo` drops variables. A file of the image's own is left alone.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use aenv_types::agent::Mirrors;

use crate::console;
use crate::step::Step;

const FIRST_LINE: &str = "# aenv writes these lines, and takes them out again\n";
const UV_FILE: &str = "etc/uv/uv.toml";
const LAST_LINE: &str = "# end of aenv's lines\n";

/// A file's name, how many of its directories may be made for it, and its settings.
type ConfigFile = (&'static str, usize, Option<String>);

fn files(mirrors: &Mirrors, roots: Option<&str>, has_authority: bool) -> [ConfigFile; 5] {
    let apt = |url| format!("Acquire::http::Proxy \"{url}\";\nAcquire::https::Proxy \"DIRECT\";\n");
    let pip = |url: &String| {
        let mut text = format!("[global]\nindex-url = {url}\n");
        let host = url.strip_prefix("http://").and_then(|rest| rest.split('/').next());
        text.extend(host.map(|host| format!("trusted-host = {host}\n")));
        text.extend(roots.map(|roots| format!("cert = {roots}\n")));
        text
    };
    let uv = |url: &String| {
        // Newer releases warn of this name, and older ones fail on its successor.
        let is_needed = has_authority && url.starts_with("https:");
        format!("index-url = \"{url}\"\n{}", if is_needed { "native-tls = true\n" } else { "" })
    };
    let npm = mirrors.npm_registry.as_ref().map(|url| format!("registry={url}\n"));
    [
        ("etc/apt/apt.conf.d/00aenv-proxy", 0, mirrors.apt_proxy.as_ref().map(apt)),
        ("etc/xdg/pip/pip.conf", 2, mirrors.python_index.as_ref().map(pip)),
        (UV_FILE, 1, mirrors.python_index.as_ref().map(uv)),
        ("etc/npmrc", 0, npm.clone()),
        ("usr/local/etc/npmrc", 0, npm),
    ]
}

/// npm looks for its file under its own prefix, which may be anywhere, and `uv --no-config` reads
/// no file at all.
pub fn variables<'a>(
    root: &Path,
    mirrors: &'a Mirrors,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let is_ours = |_: &&str| {
        fs::read(root.join(UV_FILE)).is_ok_and(|text| text.starts_with(FIRST_LINE.as_bytes()))
    };
    let uv = Some("UV_INDEX_URL").zip(mirrors.python_index.as_deref().filter(is_ours));
    uv.into_iter().chain(Some("NPM_CONFIG_REGISTRY").zip(mirrors.npm_registry.as_deref()))
}

/// `roots` is the bundle of certificates to verify a mirror with. A full disk stops no start.
pub fn install(root: &Path, mirrors: &Mirrors, roots: Option<&str>) {
    let has_authority = super::trust::installed(root).is_some();
    for (name, own_directories, settings) in files(mirrors, roots, has_authority) {
        let path = root.join(name);
        let placed = place(&path, own_directories, settings);
        console::tolerate(placed.step(format_args!("write {}", path.display())));
    }
}

fn place(path: &Path, own_directories: usize, settings: Option<String>) -> io::Result<()> {
    let found = match path.symlink_metadata() {
        Ok(file) if file.is_file() && file.len() < 1 << 20 => Some(fs::read_to_string(path)?),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        _ => return Ok(()),
    };
    let added_since = match &found {
        None => "",
        Some(text) => match text.strip_prefix(FIRST_LINE).and_then(|it| it.split_once(LAST_LINE)) {
            Some((_, rest)) => rest,
            None => return Ok(()),
        },
    };
    let ours = settings.map(|settings| [FIRST_LINE, &settings, LAST_LINE].concat());
    let wanted = ours.unwrap_or_default() + added_since;
    let mut directories = path.ancestors().skip(1);
    if wanted == found.as_deref().unwrap_or_default() {
        Ok(())
    } else if wanted.is_empty() {
        fs::remove_file(path)?;
        directories.take(own_directories).for_each(|empty| drop(fs::remove_dir(empty)));
        Ok(())
    } else if directories.nth(own_directories).is_some_and(Path::is_dir) {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        fs::write(path, wanted)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_lines_are_written_and_taken_back() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| dir.path().join(name);
        fs::create_dir_all(at("etc/uv")).unwrap();
        fs::write(at("etc/uv/uv.toml"), "the image's\n").unwrap();
        let url = || Some("http://m.test:81/a".to_owned());
        let mirrors = Mirrors { apt_proxy: url(), python_index: url(), npm_registry: url() };
        install(dir.path(), &mirrors, None);
        let read = |name| fs::read_to_string(at(name)).unwrap();
        assert!(read("etc/xdg/pip/pip.conf").contains("\ntrusted-host = m.test:81\n"));
        assert!(!at("etc/apt").exists());

        fs::write(at("etc/npmrc"), read("etc/npmrc") + "fund=false\n").unwrap();
        install(dir.path(), &Mirrors::default(), None);
        assert_eq!([read("etc/npmrc"), read("etc/uv/uv.toml")], ["fund=false\n", "the image's\n"]);
        assert!(!at("etc/xdg").exists());
    }

    #[test]
    fn uv_is_told_to_use_the_systems_roots_only_where_its_own_would_not_do() {
        for (url, has_authority, is_told) in
            [("https://m", true, true), ("https://m", false, false), ("http://m", true, false)]
        {
            let mirrors = Mirrors { python_index: Some(url.into()), ..Mirrors::default() };
            let [_, _, (_, _, uv), ..] = files(&mirrors, None, has_authority);
            assert_eq!(uv.unwrap().contains("native-tls"), is_told);
        }
    }
}
