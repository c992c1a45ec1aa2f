//! A host that loses power.

use std::path::Path;

use aenv_client::{Command, Event};
use aenv_harness::{Image, Lab, Shell, binary};
use serde_json::json;

/// Each function's first argument is the name of a sandbox.
const FUNCTIONS: &str = r#"
set -e
serve() {
    rm -f /data/server.json
    setsid aenv serve --pool-memory 0 >> /log 2>&1 < /dev/null &
    server=$!
    until [ -e /data/server.json ]; do kill -0 $server || { cat /log; exit 1; }; sleep 1; done
}
id() { cat /ids/$1; }
start() { name=$1; shift; aenv start -d -o table --timeout 9000 "$@" > /ids/$name; }
put() { aenv exec $(id $1) sh -c "yes $2 | head -n ${3:-9000} | tee /dev/shm/state > /state"; }
get() { aenv exec $(id $1) sh -c 'sync; echo 3 > /proc/sys/vm/drop_caches; cat /dev/shm/state /state | uniq -c'; }
"#;

const BEFORE: &str = r#"
exec 2> /errors; trap 'cat /errors /log' EXIT
mkdir /ids; serve
aenv pull oci:/image:latest --name tiny --memory 256 --cpu 1 > /dev/null
start paused tiny; put paused synced
aenv snapshot create $(id paused) --name saved --wait synced > /dev/null
aenv pause $(id paused) --wait synced > /dev/null
start running saved; start hardy saved --on-fault restore
start torn saved; start hardy-torn saved --on-fault restore
sync /ids/* /ids /
put hardy captured; aenv snapshot create $(id hardy) --wait synced > /dev/null; put hardy later
put torn unsynced 300000; put hardy-torn unsynced 300000
aenv exec $(id running) workload run > /dev/null &
# The power goes before the server has recorded that these two captures are synced.
sqlite3 /data/private/catalog.db '.timeout 60000' "CREATE TRIGGER too_late BEFORE UPDATE ON snapshots
    WHEN new.level = 'synced' BEGIN SELECT RAISE(ABORT, 'the power is about to go'); END"
aenv pause $(id torn) $(id hardy-torn) > /dev/null
kill -STOP $server; sync /data/private/catalog.db-wal
echo cut; sleep 1000
"#;

#[tokio::test]
#[ignore = "long: it runs in a lab"]
async fn after_a_loss_of_power_what_was_synced_is_whole_and_what_is_torn_says_so() {
    let image = tempfile::tempdir().unwrap();
    Image::tiny().write(image.path());
    let variables = json!({"AENV_DATA_DIR": "/data", "AENV_RUNTIME": "qemu"});
    let lab = Lab::start(2, 2048, variables, |server| {
        let programs = Lab::programs(&["mkfs.ext4", "mke2fs", "qemu-system-x86_64", "sqlite3"]);
        let firmware = ["/usr/share/qemu", "/usr/share/seabios"].into_iter();
        firmware
            .fold(programs, |layer, path| layer.tree(path, Path::new(path)))
            .program("/usr/bin/aenv", binary())
            .tree("/image", image.path())
            .tree("/data/private/kernel", &server.dir().join("private/kernel"))
    })
    .await
    .with_kvm()
    .await;
    let sh = async |script: &str| lab.machine.sh(&format!("{FUNCTIONS}{script}")).await;

    let mut writing =
        lab.machine.start(&Command::shell(&format!("{FUNCTIONS}{BEFORE}"))).await.unwrap();
    let Event::Stdout(said) = writing.next().await.unwrap() else { panic!("it ended in silence") };
    assert_eq!(String::from_utf8_lossy(&said), "cut\n");
    lab.cut_power().await;
    sh("sqlite3 /data/private/catalog.db 'DROP TRIGGER too_late'; serve").await;

    let whole = |text: &str, lines: u32| format!("{} {text}", 2 * lines);
    assert_eq!(
        sh("aenv resume $(id paused) > /dev/null; get paused").await.trim(),
        whole("synced", 9000)
    );
    assert_eq!(sh("start new saved; get new").await.trim(), whole("synced", 9000));
    assert_eq!(sh("get hardy").await.trim(), whole("captured", 9000));
    let said = sh("! aenv exec $(id running) true 2>&1 && aenv ends $(id running)").await;
    assert!(said.contains("fault of the platform") && said.contains("reboot"), "{said}");

    let said = sh("! aenv resume $(id torn) 2>&1").await;
    assert!(said.contains("is torn"), "{said}");
    assert_eq!(
        sh("aenv resume $(id hardy-torn) > /dev/null; get hardy-torn").await.trim(),
        whole("synced", 9000)
    );
    sh("aenv verify saved").await;
}
