use serde_json::json;

use crate::client::{Guest, assert_fault, encode, eventually, json_of, sh};

#[tokio::test]
async fn a_command_gives_both_outputs_and_its_exit_code() {
    let outcome = Guest::new().await.run("echo out; echo err > /dev/stderr; exit 3").await;
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("out\n", "err\n"));
    let status = "exit status 3";
    assert_eq!(
        outcome.end,
        json!({"exitCode": 3, "exited": true, "status": status, "error": status})
    );
    assert!(outcome.error.is_null());
}

#[tokio::test]
async fn a_command_leads_its_own_session_and_holds_nothing_of_the_agents() {
    let script = "test $(cut -d' ' -f6 /proc/$$/stat) = $$ && ls /proc/$$/fd; kill -PIPE $$";
    let outcome = Guest::new().await.run(script).await;
    assert_eq!(outcome.stdout, "0\n1\n2\n");
    assert_eq!(outcome.end["status"], "signal: broken pipe");
}

#[tokio::test]
async fn a_command_that_cannot_start_names_the_cause() {
    let guest = Guest::new().await;
    for (process, words) in [
        (json!({"cmd": "no-such-program"}), "not found in PATH"),
        (json!({"cmd": "/no/such/program"}), "does not exist"),
        (json!({"cmd": "/etc/passwd"}), "Permission denied"),
        (json!({"cmd": "true", "cwd": "/no/such"}), "cwd '/no/such' does not exist"),
        (json!({"cmd": "true", "args": ["a\0"]}), "NUL"),
        (json!({"cmd": "true", "envs": {"A=B": "c"}}), "name of a variable"),
        (json!({"cmd": 7}), "invalid message"),
        (json!({}), "no command"),
    ] {
        let outcome = guest.start(json!({"process": process}), &[]).await.finish().await;
        assert_fault(&outcome.error, "invalid_argument", words);
    }
}

#[tokio::test]
async fn input_arrives_in_order_until_stdin_is_closed() {
    let guest = Guest::new().await;
    let mut stream = guest.start(sh("cat"), &[]).await;
    let process = json!({"pid": stream.pid().await});
    let input = |text: &str| json!({"process": process, "input": {"stdin": encode(text)}});
    assert_eq!(guest.process("SendInput", input("a")).await, json!({}));
    let large = "b".repeat(100_000);
    let events = [
        json!({"start": {"process": process}}),
        json!({"data": input(&large)}),
        json!({"keepalive": {}}),
        json!({"data": input("c")}),
    ];
    let mut reply = guest.stream("/process.Process/StreamInput", &[], &events).await;
    assert_eq!((reply.next().await, reply.next().await), (Ok(json!({})), Err(json!({}))));
    guest.process("CloseStdin", json!({"process": process})).await;
    assert_eq!(stream.finish().await.stdout, format!("a{large}c"));
}

#[tokio::test]
async fn a_command_without_stdin_reads_nothing_and_refuses_input() {
    let guest = Guest::new().await;
    let mut request = sh("cat; echo done; exec sleep 30");
    request["stdin"] = json!(false);
    let mut stream = guest.start(request, &[]).await;
    let process = json!({"pid": stream.pid().await});
    assert_eq!(stream.next().await.unwrap()["event"]["data"]["stdout"], encode("done\n"));
    let refusal =
        guest.process("SendInput", json!({"process": process, "input": {"stdin": ""}})).await;
    assert_fault(&refusal, "failed_precondition", "stdin is not enabled");
    guest.process("SendSignal", json!({"process": process, "signal": "SIGNAL_SIGTERM"})).await;
    assert_eq!(stream.finish().await.end["status"], "signal: terminated");
}

#[tokio::test]
async fn a_tagged_command_is_listed_until_it_is_killed_and_its_end_is_kept() {
    let guest = Guest::new().await;
    let config = json!({"cmd": "sleep", "args": ["30"], "envs": {"A": "b"}});
    let pid = guest.start(json!({"process": config, "tag": "job"}), &[]).await.pid().await;
    let listed = json!({"processes": [{"pid": pid, "tag": "job", "config": config}]});
    assert_eq!(guest.process("List", json!({})).await, listed);

    let kill = json!({"process": {"tag": "job"}, "signal": "SIGNAL_SIGKILL"});
    assert_eq!(guest.process("SendSignal", kill.clone()).await, json!({}));
    assert!(!guest.is_running(pid).await);
    assert_fault(&guest.process("SendSignal", kill).await, "not_found", "tag job");

    let end = guest.connect(json!({"pid": pid})).await.finish().await.end;
    assert_eq!((&end["exitCode"], &end["exited"]), (&json!(-1), &json!(false)));
    assert_fault(
        &guest.connect(json!({"pid": 1})).await.finish().await.error,
        "not_found",
        "pid 1",
    );
}

#[tokio::test]
async fn the_deadline_kills_a_command_whether_or_not_its_client_stays() {
    let guest = Guest::new().await;
    let deadline = [("connect-timeout-ms", "300")];
    let abandoned = guest.start(sh("exec sleep 30"), &deadline).await.pid().await;
    let mut stream = guest.start(sh("exec yes"), &deadline).await;
    let followed = stream.pid().await;
    assert_fault(&stream.finish().await.error, "deadline_exceeded", "deadline");
    for pid in [abandoned, followed] {
        assert_eq!(
            guest.connect(json!({"pid": pid})).await.finish().await.end["status"],
            "signal: killed"
        );
    }
}

#[tokio::test]
async fn the_rest_of_a_killed_pipeline_does_not_write_for_ever() {
    let guest = Guest::new().await;
    let mut stream = guest.start(sh("(yes; touch stopped); true"), &[]).await;
    let pid = stream.pid().await;
    stream.next().await.unwrap();
    guest.process("SendSignal", json!({"process": {"pid": pid}, "signal": 9})).await;
    eventually(async || guest.home("stopped").exists()).await;
}

#[tokio::test]
async fn an_idle_stream_gets_keepalives() {
    let guest = Guest::new().await;
    let mut stream = guest.start(sh("cat"), &[("keepalive-ping-interval", "1")]).await;
    stream.pid().await;
    assert_eq!(stream.next().await, Ok(json!({"event": {"keepalive": {}}})));
}

#[tokio::test]
async fn a_pty_is_the_commands_terminal_and_can_be_resized() {
    let guest = Guest::new().await;
    let mut request = sh("stty size; read line < /dev/tty; stty size; echo got $line > $(tty)");
    request["pty"] = json!({"size": {"cols": 80, "rows": 24}});
    let mut stream = guest.start(request, &[]).await;
    let process = json!({"pid": stream.pid().await});
    assert_eq!(stream.next().await.unwrap()["event"]["data"]["pty"], encode("24 80\r\n"));
    let refusal = guest.process("CloseStdin", json!({"process": process})).await;
    assert_fault(&refusal, "failed_precondition", "Ctrl+D");
    let resize = json!({"process": process, "pty": {"size": {"cols": 100, "rows": 30}}});
    guest.process("Update", resize).await;
    guest.process("SendInput", json!({"process": process, "input": {"pty": encode("x\n")}})).await;
    let outcome = stream.finish().await;
    assert_eq!(outcome.pty, "x\r\n30 100\r\ngot x\r\n");
    assert_eq!(outcome.end["exitCode"], 0);
}

#[tokio::test]
async fn other_codecs_compression_and_broken_frames_are_refused() {
    let guest = Guest::new().await;
    let (list, start) = ("/process.Process/List", "/process.Process/Start");
    let response = guest.send("POST", list, &[("content-type", "application/proto")], "").await;
    assert_eq!(response.status(), 415);
    assert_fault(&json_of(response).await, "unimplemented", "send application/json");
    for (header, code, words) in [
        (("connect-content-encoding", "gzip"), "unimplemented", "gzip"),
        (("connect-timeout-ms", "soon"), "invalid_argument", "soon"),
    ] {
        assert_fault(&guest.start(sh("true"), &[header]).await.finish().await.error, code, words);
    }
    let streaming = [("content-type", "application/connect+json")];
    for (body, words) in [(&b"\0\0\0\0\x09{}"[..], "inside a message"), (b"\0\x7f\0\0\0", "16 MiB")]
    {
        let reply =
            crate::client::bytes_of(guest.send("POST", start, &streaming, body).await).await;
        assert!(String::from_utf8_lossy(&reply).contains(words), "{reply:?}");
    }
    assert_fault(&guest.process("Nothing", json!({})).await, "unimplemented", "no method");
}
