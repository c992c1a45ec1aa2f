//! What a guest's unprivileged user can get from the agent, which is root.

use aenv_client::{Command, Output, Sandbox, StatusCode};
use aenv_harness::{Server, Shell};
use aenv_types::agent::PORT;
use aenv_types::network::{GATEWAY_ADDRESS, GUEST_ADDRESS};
use serde_json::json;

use crate::http;

async fn as_user(sandbox: &Sandbox, script: &str) -> Output {
    let command = Command { user: Some("1000:1000".into()), ..Command::shell(script) };
    sandbox.start(&command).await.unwrap().wait().await.unwrap()
}

async fn it_answers_no_process_of_the_guest(server: &Server, sandbox: &Sandbox) {
    let ask = |to| format!(r"printf 'GET /health HTTP/1.0\r\n\r\n' | nc -w 5 {to} {PORT}");
    let attempts = [
        ask(GUEST_ADDRESS.to_string()),
        ask("127.0.0.1".into()),
        ask(GATEWAY_ADDRESS.to_string()),
        format!("ip address add {GATEWAY_ADDRESS}/32 dev lo && echo forged"),
        format!("timeout 5 httpd -f -p {GUEST_ADDRESS}:{PORT} 2>&1 | grep -v 'in use'"),
        "for p in 1 $PPID; do head -c 1 /proc/$p/environ; kill -9 $p && echo hit; done".into(),
        // gVisor lists them for any user, and then goes by the mode of each.
        "for f in /proc/1/fd/*; do (: < $f) && echo $f; ls $f/*; done".into(),
        "for f in /proc/$PPID/fd/*; do test -c $f -o -O $f || { (: >> $f) && echo $f; }; done"
            .into(),
        "cd /dev/.aenv; for f in aenv-agent modprobe env.json new; do : >> $f && echo $f; done"
            .into(),
        "echo > /dev/console && echo printed".into(),
    ];
    for attempt in attempts {
        let output = as_user(sandbox, &attempt).await;
        assert_eq!(String::from_utf8_lossy(&output.stdout), "", "{attempt}");
    }
    let inherited = as_user(sandbox, "grep CapPrm /proc/$$/status; ls /proc/$$/fd; true").await;
    assert_eq!(inherited.stdout, b"CapPrm:\t0000000000000000\n0\n1\n2\n");

    // A guest that can reach the server knows its own id, and has no token.
    for (path, status) in [
        ("/process.Process/Start", StatusCode::UNAUTHORIZED),
        ("/files?path=/etc/passwd", StatusCode::UNAUTHORIZED),
        ("/aenv/init", StatusCode::NOT_FOUND),
        ("/aenv/tunnel?port=49983", StatusCode::NOT_FOUND),
    ] {
        let request = http().post(format!("{}{path}", server.url()));
        let by_name = request.header("host", format!("+0{PORT}-{}.localhost", sandbox.id()));
        assert_eq!(by_name.send().await.unwrap().status(), status, "{path}");
    }
    assert!(sandbox.dial(PORT).await.is_err());
}

async fn it_follows_a_users_link_only_where_that_user_could_go(sandbox: &Sandbox) {
    sandbox
        .sh("echo secret > /etc/secret; chmod 600 /etc/secret; mkdir /home; chown 1000 /home")
        .await;
    let plant = "cd /home; ln -s /etc/secret file; ln -s ../etc dir; ln -s /etc/new dangling; \
        ln -s /etc/passwd public; ln -s own link; ln -s loop loop; ! ln /etc/passwd hard";
    assert_eq!(as_user(sandbox, plant).await.code, 0);
    let before = sandbox.sh("ls -lR /etc; cat /etc/secret").await;
    let files = sandbox.files(Some("1000:1000"));
    let write = async |path| {
        files.upload(path, futures_util::stream::iter([Ok("mine".into())])).await.map(drop)
    };
    let away = json!({"source": "/home/dir/secret", "destination": "/home/stolen"});

    for refused in [
        write("/home/file").await,
        write("/home/public").await,
        write("/home/dangling").await,
        write("/home/dir/new/file").await,
        files.download("/home/file").await.map(drop),
        files.make_dir("/home/dir/new").await.map(drop),
        files.remove("/home/dir/secret").await,
        sandbox
            .call::<serde_json::Value>("/filesystem.Filesystem/Move", None, &away)
            .await
            .map(drop),
    ] {
        let refused = refused.unwrap_err().to_string();
        assert!(refused.contains("a link of user 1000 leads where"), "{refused}");
    }

    assert!(write("/home/loop").await.is_err());
    assert_eq!(sandbox.sh("ls -lR /etc; cat /etc/secret").await, before);
    write("/home/link").await.unwrap();
    assert_eq!(sandbox.read_file("/home/own").await.unwrap(), b"mine");
    assert!(sandbox.read_file("/home/public").await.unwrap().starts_with(b"root:"));
    files.remove("/home/file").await.unwrap();
    sandbox.sh("ln -s /etc/secret /home/roots").await;
    assert_eq!(sandbox.read_file("/home/roots").await.unwrap(), b"secret\n");
}

#[tokio::test]
async fn an_unprivileged_process_cannot_use_the_agent_to_become_root() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    it_answers_no_process_of_the_guest(&server, &sandbox).await;
    it_follows_a_users_link_only_where_that_user_could_go(&sandbox).await;
}
