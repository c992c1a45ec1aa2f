use serde_json::{Value, json};

use crate::client::{Guest, assert_fault};

#[tokio::test]
async fn stat_describes_a_file_and_what_a_link_leads_to() {
    let guest = Guest::new().await;
    guest
        .run("printf abc > f; chmod 640 f; touch -d @86400.5 f; ln -s f link; ln -s no broken")
        .await;
    let stat = async |path| guest.filesystem("Stat", json!({"path": path})).await;
    let expected = json!({"entry": {
        "name": "f", "type": "FILE_TYPE_FILE", "path": guest.home("f"), "size": "3", "mode": 0o640,
        "permissions": "-rw-r-----", "owner": "ada", "group": "staff",
        "modifiedTime": "1970-01-02T00:00:00.500Z",
    }});
    assert_eq!(stat("f").await, expected);
    let link = &stat("link").await["entry"];
    assert_eq!((&link["type"], &link["mode"]), (&json!("FILE_TYPE_FILE"), &json!(0o640)));
    assert_eq!(
        (&link["symlinkTarget"], &link["isSymlink"]),
        (&json!(guest.home("f")), &json!(true))
    );
    assert_eq!(stat("broken").await["entry"]["type"], "FILE_TYPE_SYMLINK");
    assert_fault(&stat("absent").await, "not_found", "absent");
    assert_fault(&stat("f/below").await, "not_found", "below");
}

#[tokio::test]
async fn a_listing_is_depth_first_by_name_and_enters_no_link() {
    let guest = Guest::new().await;
    guest.run("mkdir -p b/d/e; touch a b/c z; ln -s b link").await;
    let list = async |path, depth| {
        guest.filesystem("ListDir", json!({"path": path, "depth": depth})).await
    };
    let names = |reply: Value| -> String {
        reply["entries"].as_array().unwrap().iter().map(|e| e["name"].as_str().unwrap()).collect()
    };
    assert_eq!(names(list("~", 0).await), "ablinkz");
    assert_eq!(names(list("~", 2).await), "abcdlinkz");
    assert_eq!(list("link", 1).await["entries"][0]["path"], json!(guest.home("link/c")));
    assert_fault(&list("a", 1).await, "invalid_argument", "not a directory");
    assert_fault(&list("absent", 1).await, "not_found", "absent");
}

#[tokio::test]
async fn making_and_moving_create_parents_for_the_user() {
    let guest = Guest::new().await;
    let make = async |path| guest.filesystem("MakeDir", json!({"path": path})).await;
    assert_eq!(make("a/b").await["entry"]["owner"], "ada");
    assert_fault(&make("a/b").await, "already_exists", "a/b");
    assert_fault(&make("../etc/passwd").await, "invalid_argument", "not a directory");

    let rename =
        async |to| guest.filesystem("Move", json!({"source": "a", "destination": to})).await;
    assert_eq!(rename("c/d").await["entry"]["path"], json!(guest.home("c/d")));
    assert!(guest.home("c/d/b").is_dir());
    assert_fault(&rename("e/f").await, "not_found", "/a'");
    assert!(!guest.home("e").exists());
}

#[tokio::test]
async fn removing_takes_a_whole_tree_but_never_a_links_target() {
    let guest = Guest::new().await;
    guest
        .run("mkdir -p tree/sub kept; touch kept/f; ln -s ../kept tree/link; ln -s kept link")
        .await;
    for path in ["tree", "absent", &format!("{}/", guest.home("link").display())] {
        assert_eq!(guest.filesystem("Remove", json!({"path": path})).await, json!({}));
    }
    assert_eq!(guest.run("find . -mindepth 1").await.stdout, "./kept\n./kept/f\n");
}
