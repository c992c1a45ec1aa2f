//! The ublk half of these tests, on a machine that is sure to have the driver.

use aenv_harness::Lab;
use serde_json::json;

#[tokio::test]
async fn the_tests_of_drives_pass_on_ublk() {
    let tools = |_: &_| Lab::programs(&["mkfs.ext4", "e2fsck", "debugfs"]);
    let lab = Lab::start(2, 768, json!({"AENV_DISK_EXPORT": "ublk"}), tools).await;
    lab.pass(["drives::", "devices::", "waiting::"]).await;
}
