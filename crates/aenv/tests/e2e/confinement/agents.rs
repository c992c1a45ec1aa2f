//! A guest whose root has put a hostile server in the agent's place.

use aenv_client::{Method, StatusCode};
use aenv_harness::{Seed, Server, Shell, eventually};
use serde_json::json;

use super::anonymous_mib;

#[tokio::test]
async fn every_reply_of_an_agent_is_bounded_and_none_steers_the_client() {
    aenv_harness::needs_vm("the impostor does not speak the protocol of its link");
    let server = Server::with(Seed::Tiny, &["--pool-memory=0"]).await;
    let (sandbox, neighbour) = (server.sandbox().await, server.sandbox().await);
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let client = client.build().unwrap();
    let ask = async |path: &str| {
        let request = client.post(format!("{}{path}", server.url()));
        let request = request.header("e2b-sandbox-id", sandbox.id());
        request.header("x-access-token", sandbox.token()).send().await.unwrap()
    };
    let before = anonymous_mib(server.pid());
    drop(sandbox.run("mount --bind /bin/workload /dev/.aenv/aenv-agent; kill -9 $PPID").await);
    eventually("the impostor answers", async || {
        ask("/files").await.text().await.unwrap().contains("agent answered 307")
    })
    .await;

    let with_cookie = ask("/filesystem.Filesystem/Stat").await;
    assert!(!with_cookie.headers().contains_key("set-cookie"));
    assert!(with_cookie.status().is_success(), "{}", with_cookie.text().await.unwrap());
    let endless_head = ask("/filesystem.Filesystem/ListDir").await;
    assert_eq!(endless_head.status(), StatusCode::BAD_GATEWAY);
    let endless_frame = sandbox.run("true").await.unwrap_err().to_string();
    assert!(endless_frame.contains("too long"), "{endless_frame}");

    let disk_alone = json!({"memory": false});
    let wordy = sandbox.request(Method::POST, "/pause", Some(&disk_alone)).await.unwrap_err();
    let wordy = wordy.to_string();
    assert!(wordy.contains("agent failed: 500"), "{wordy}");
    assert!(wordy.len() < 2000 && !wordy.contains(char::is_control), "{wordy}");

    let if_healthy = json!({"requireHealthyGuest": true});
    let silent = sandbox.request(Method::POST, "/pause", Some(&if_healthy)).await;
    let silent = silent.unwrap_err().to_string();
    assert!(silent.contains("did not answer within 10 s"), "{silent}");

    let endless_body = sandbox.fork(1).await.unwrap().pop().unwrap().unwrap_err().to_string();
    assert!(endless_body.contains("length limit exceeded"), "{endless_body}");

    assert!(anonymous_mib(server.pid()) <= before + 16);
    assert_eq!(neighbour.sh("echo unharmed").await, "unharmed");
    sandbox.kill().await.unwrap();
}
