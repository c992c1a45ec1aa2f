use std::fs;

use serde_json::json;

use crate::client::{Guest, encode, eventually, sh};

fn numbers(count: u32) -> String {
    (1..=count).map(|number| format!("{number}\n")).collect()
}

/// Waits until a process is asleep and has stopped writing.
pub async fn until_blocked(pid: u64) {
    let (mut last, mut unchanged) = (String::new(), 0);
    eventually(async || {
        let now = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        unchanged = if now == last && now.contains("S (sleeping)") { unchanged + 1 } else { 0 };
        last = now;
        unchanged == 20
    })
    .await;
}

#[tokio::test]
async fn a_slow_reader_slows_the_command_and_loses_nothing() {
    let guest = Guest::new().await;
    let mut stream = guest.start(sh("exec seq 2500000"), &[]).await;
    until_blocked(stream.pid().await).await;
    assert!(stream.finish().await.stdout == numbers(2_500_000));
}

#[tokio::test]
async fn with_no_reader_a_command_runs_on_and_its_newest_output_goes_to_one_reader() {
    let guest = Guest::new().await;
    let pid = guest.start(sh("read go; seq 1000000"), &[]).await.pid().await;
    let process = json!({"pid": pid});
    guest.process("CloseStdin", json!({"process": process})).await;
    eventually(async || !guest.is_running(pid).await).await;

    let backlog = guest.connect(process.clone()).await.finish().await.stdout;
    assert!((200 << 10..=320 << 10).contains(&backlog.len()), "{}", backlog.len());
    assert!(numbers(1_000_000).ends_with(&backlog));
    let again = guest.connect(process).await.finish().await;
    assert_eq!((&*again.stdout, &again.end["exitCode"]), ("", &json!(0)));
}

#[tokio::test]
async fn every_reader_gets_what_is_written_while_it_is_connected() {
    let guest = Guest::new().await;
    let mut first = guest.start(sh("echo early; read go; seq 200000"), &[]).await;
    let process = json!({"pid": first.pid().await});
    assert_eq!(first.next().await.unwrap()["event"]["data"]["stdout"], encode("early\n"));
    let second = guest.connect(process.clone()).await;
    guest.process("CloseStdin", json!({"process": process})).await;
    let (first, second) = tokio::join!(first.finish(), second.finish());
    assert!(first.stdout == numbers(200_000) && second.stdout == first.stdout);
}

#[tokio::test]
async fn a_daemon_neither_holds_the_end_back_nor_dies_when_it_writes() {
    let guest = Guest::new().await;
    let daemon =
        "until [ -e go ] || [ ! -e \"$PWD\" ]; do sleep 0.02; done; seq 100000 && touch alive";
    let outcome = guest.run(&format!("({daemon}) & echo started")).await;
    assert_eq!((&*outcome.stdout, &outcome.end["exitCode"]), ("started\n", &json!(0)));
    fs::write(guest.home("go"), "").unwrap();
    eventually(async || guest.home("alive").exists()).await;
}

#[tokio::test]
async fn a_daemon_that_never_stops_writing_does_not_hold_the_end_back() {
    let outcome = Guest::new().await.run("timeout 30 yes & echo last >&2").await;
    assert_eq!((&*outcome.stderr, &outcome.end["exitCode"]), ("last\n", &json!(0)));
}

#[tokio::test]
async fn what_a_child_writes_just_after_the_exit_still_arrives() {
    let script = "(while kill -0 $$ 2>/dev/null; do :; done; echo late) &";
    assert_eq!(Guest::new().await.run(script).await.stdout, "late\n");
}
