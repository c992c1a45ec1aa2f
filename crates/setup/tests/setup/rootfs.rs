//! The images `base` and `code-interpreter-v1`.

use aenv_setup::rootfs::{Recipe, build, is_built};

use crate::{assert_says, sh};

#[test]
fn a_directory_that_holds_something_else_is_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("notes"), "mine").unwrap();
    assert!(!is_built(Recipe::Base, dir.path()));
    assert_says(build(Recipe::Base, dir.path(), &|_| {}), "other than an OCI layout");
    assert_eq!(sh(r#"ls -A "$1""#, &[&dir.path()]), "notes\n");
}

#[test]
#[ignore = "downloads a distribution through apt, and takes minutes"]
fn base_has_its_tools_and_user_and_nothing_of_the_host() {
    let dir = tempfile::tempdir().unwrap();
    let layout = dir.path().join("base");
    build(Recipe::Base, &layout, &|_| {}).unwrap();
    assert!(is_built(Recipe::Base, &layout));

    let inside = r#"for tool in python python3 pip node npm yarn git gh curl gcc make; do
            $tool --version; done
        command -v socat; command -v ss; command -v pgrep; command -v ping
        sudo -n true; touch /code/a /usr/local/bin/a; grep -q '^deb ' /etc/apt/sources.list
        for file in hostname resolv.conf; do test ! -e /etc/$file; done; test ! -s /etc/machine-id
        id -un"#;
    let script = r#"cd "$1"; mkdir root
        tar -xf "$(find base/blobs -size +1M)" --zstd --numeric-owner -C root
        unshare --net chroot --userspec=1000:1000 root \
            env -i HOME=/home/user PATH=/usr/local/bin:/usr/bin sh -euc "$2""#;
    assert!(sh(script, &[&dir.path(), &inside]).ends_with("\nuser\n"));
}

#[test]
#[ignore = "downloads a distribution through apt, and takes minutes"]
fn the_code_interpreter_is_base_and_one_layer_that_leaves_a_guest_nothing_to_prepare() {
    let dir = tempfile::tempdir().unwrap();
    let layout = dir.path().join(Recipe::CodeInterpreter.name());
    build(Recipe::CodeInterpreter, &layout, &|_| {}).unwrap();
    assert!(is_built(Recipe::CodeInterpreter, &layout));
    assert!(is_built(Recipe::Base, &dir.path().join("base")));

    let layers = |name: &str| {
        let script = r#"skopeo inspect --format '{{range .Layers}}{{println .}}{{end}}' "oci:$1""#;
        let digests = sh(script, &[&dir.path().join(name)]);
        digests.split_whitespace().map(|digest| digest.replace(':', "/")).collect::<Vec<_>>()
    };
    let [below, added] = layers("code-interpreter-v1").try_into().unwrap();
    assert_eq!(layers("base"), [below.as_str()]);

    let inside = r#"ls ~/.cache/matplotlib/fontlist-*.json; test -z "$(dpkg --audit)"
        python3 -v -c 'import aenv_interpreter.kernel, aenv_interpreter.routes, pandas, pylab' 2>~/log
        grep -c 'code object from .*\.py$' ~/log || true"#;
    let script = r#"cd "$1"; mkdir root
        for layer in "$2" "$3"; do tar -xf "blobs/$layer" --zstd --numeric-owner -C root; done
        unshare --net chroot --userspec=1000:1000 root \
            env -i HOME=/home/user PATH=/usr/bin sh -euc "$4""#;
    assert!(sh(script, &[&layout, &below, &added, &inside]).ends_with(".json\n0\n"));
}
