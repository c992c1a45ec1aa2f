//! `start` and `connect`, attached.

use aenv_harness::{Server, Shell, eventually};
use rustix::process::{Signal, kill_process};

use super::terminal::Terminal;
use super::{Cli, fed};
use crate::replies::AsJson;

#[tokio::test]
async fn a_user_works_in_a_shell_leaves_it_and_comes_back() {
    let server = Server::start().await;
    let mut terminal = Terminal::with(server.aenv(&["start", "tiny", "--timeout", "8"]));
    terminal.shows("started sandbox ").await;
    let id = terminal.shows("\r\n").await;
    let sandbox = server.sandbox_named(&id).await;
    let first_end = sandbox.info().await.json().unwrap()["endAt"].as_str().unwrap().to_owned();
    terminal.shows("# ").await;
    assert!(!terminal.is_as_it_was());

    terminal.press("stty size\r");
    terminal.shows("30 200").await;
    terminal.resize(41, 123);
    terminal.press("until [ \"$(stty size)\" = '41 123' ]; do :; done; echo re''sized\r");
    terminal.shows("resized").await;

    terminal.press("sh -c 'echo a\"\"sleep; exec sleep 1000'\r");
    terminal.shows("asleep").await;
    terminal.press("\x03");
    terminal.shows("# ").await;

    let first_end: aenv_types::Time = first_end.parse().unwrap();
    eventually("its timeout has passed", async || {
        (aenv_types::now() - first_end).num_seconds() > 0
    })
    .await;
    terminal.press("echo kept > /note; exit 7\r");
    terminal.shows(&format!("aenv connect {id}")).await;
    terminal.shows(&format!("aenv delete {id}")).await;
    assert_eq!(terminal.exit_code().await, Some(7));
    assert!(terminal.is_as_it_was());

    sandbox.pause().await.unwrap();
    let piped = fed(&mut server.aenv(&["cn", &id[..6]]), b"cat /note\necho aside >&2\nexit 3\n");
    assert_eq!((piped.status.code(), &piped.stdout[..]), (Some(3), &b"kept\n"[..]));
    assert!(piped.stderr.starts_with(b"aside\n"));
}

#[tokio::test]
async fn the_terminal_is_restored_however_a_shell_ends() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let attach = async || {
        let mut terminal = Terminal::with(server.aenv(&["connect", sandbox.id()]));
        terminal.shows("# ").await;
        terminal
    };

    let mut terminal = attach().await;
    terminal.press("echo $$ > /shell; echo wri''tten\r");
    terminal.shows("written").await;
    kill_process(terminal.pid(), Signal::TERM).unwrap();
    assert_eq!(terminal.exit_code().await, Some(143));
    assert!(terminal.is_as_it_was());
    let is_gone = async || sandbox.sh("ls /proc | grep -x $(cat /shell) || true").await.is_empty();
    eventually("the guest's shell is gone", is_gone).await;

    let mut terminal = attach().await;
    sandbox.pause().await.unwrap();
    terminal.shows("is paused").await;
    assert_eq!(terminal.exit_code().await, Some(125));
    assert!(terminal.is_as_it_was());
    assert_eq!(sandbox.info().await.json().unwrap()["state"], "paused");
}
