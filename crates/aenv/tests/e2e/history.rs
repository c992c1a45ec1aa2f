//! Looking back at a sandbox.

use std::io::Write;
use std::process::Stdio;

use aenv_client::{Command, Method, StatusCode};
use aenv_harness::{Seed, Server, Shell, eventually, output_of};
use aenv_types::end::Cause;
use aenv_types::history::RefusedKind;
use serde_json::json;

use crate::replies::AsRows;

#[tokio::test]
async fn commands_the_console_and_refusals_outlast_a_pause_a_crash_and_the_server() {
    aenv_harness::needs_vm("it has no modules, and writes nothing to the console when it crashes");
    let mut server = Server::start().await;
    let sandbox = server.sandbox_with(json!({"allow_internet_access": false})).await;
    let failing = Command {
        user: Some("65534".into()),
        env: [("TOKEN".into(), "hush-hush".into())].into(),
        ..Command::shell(r"seq 100000; printf 'oops\033[2J' >&2; exit 3")
    };
    sandbox.start(&failing).await.unwrap().wait().await.unwrap();
    let job = |method: Method| {
        let request = crate::http().request(method, format!("{}/commands/k?wait=50", server.url()));
        let request =
            request.header("e2b-sandbox-id", sandbox.id()).header("e2b-sandbox-port", 49983);
        request.header("x-access-token", sandbox.token())
    };
    let waiting = json!({"command": "echo before; until [ -e /go ]; do sleep 0.1; done; exit 4"});
    job(Method::PUT).json(&waiting).send().await.unwrap().text().await.unwrap();
    sandbox.sh("! wget -qO- http://198.51.100.9:81/ && ! wget -qO- http://leak.test/").await;
    sandbox.sh("! mount -t nosuchfs none /tmp").await;
    assert!(sandbox.start(&Command::new("absent", ["a b", "c"])).await.is_err());

    sandbox.pause().await.unwrap();
    assert_eq!(server.history(sandbox.id()).await.unwrap().history.commands.len(), 5);
    sandbox.resume().await.unwrap();
    sandbox.write_file("/go", "").await.unwrap();
    let has_ended = async || {
        let reply = job(Method::GET).send().await.unwrap().text().await.unwrap();
        reply.contains("exitCode")
    };
    eventually("the job ends", has_ended).await;
    drop(sandbox.run("echo c > /proc/sysrq-trigger").await);
    server.stop();
    server.restart().await;

    let report = server.history(sandbox.id()).await.unwrap();
    let [failed, job, _, _, absent, last] = &Vec::from(report.history.commands.clone())[..] else {
        panic!("{report:#?}")
    };
    assert_eq!((failed.user.as_deref(), failed.exit_code), (Some("65534"), Some(3)));
    assert!(failed.stdout.ends_with("99999\n100000\n") && failed.stdout.len() <= 1024);
    assert_eq!((job.user.as_deref(), job.exit_code), (Some("root"), Some(4)));
    assert!(job.stdout.ends_with("before\n") && job.ended_at > Some(absent.started_at));
    assert_eq!(absent.command.as_deref(), Some("absent 'a b' c"));
    assert!(absent.error.as_ref().unwrap().contains("not found in PATH"));
    assert_eq!(
        (last.command.as_deref(), last.ended_at),
        (Some("echo c > /proc/sysrq-trigger"), None)
    );
    let refused = Vec::from_iter(report.history.refused.iter().map(|it| (it.kind, &*it.to)));
    assert_eq!(refused, [(RefusedKind::Tcp, "198.51.100.9:81"), (RefusedKind::Dns, "leak.test")]);
    assert!(report.history.refused[0].at > failed.started_at);
    assert_eq!(report.end.as_ref().unwrap().cause, Cause::Crashed);
    assert!(!json!(report).to_string().contains("hush-hush"));

    let shown = output_of(server.cli().args(["history", sandbox.id()]));
    print!("{shown}");
    for words in [
        "65534$ seq 100000",
        r"! oops\u{1b}[2J",
        "exit 3, after",
        "refused: TCP to 198.51.100.9:81",
        "cannot load the module fs-nosuchfs",
        "Kernel panic",
        "ended: crashed",
    ] {
        assert!(shown.contains(words), "it lacks {words}");
    }

    server.stop();
    server.restart_with(&["--keep-history", "1s"]).await;
    let forgotten = async || server.history(sandbox.id()).await.unwrap().history.is_empty();
    eventually("an old history is forgotten", forgotten).await;
}

#[tokio::test]
async fn a_team_keeps_last_states_for_a_while_and_within_a_size() {
    // The shortest of these times is how often the server looks for what has expired.
    let server = Server::with(Seed::Tiny, &["--pool-memory=0", "--keep-checkpoints=1s"]).await;
    let keep = |flags: &str| {
        output_of(server.cli().args(["team", "set", "default"]).args(flags.split(' ')))
    };
    let ended = async |script: &str| {
        let sandbox = server.sandbox_with(json!({"metadata": {"run": "one"}})).await;
        sandbox.sh(script).await;
        sandbox.kill().await.unwrap();
        sandbox.id().to_owned()
    };
    let is_kept = async |id: &str| server.history(id).await.unwrap().last_state_until.is_some();
    let unkept = server.start_last_state(&ended("true").await, 60).await.unwrap_err();
    assert_eq!(unkept.status(), Some(StatusCode::NOT_FOUND));
    let before = server.blobs().len();

    keep("--keep-last-states 6h --last-states-size 48");
    let first = ended("echo memory > /dev/shm/a; head -c 24m /dev/urandom > /a").await;
    let mut shell = server.cli();
    shell.args(["history", &first, "--shell"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut shell = shell.spawn().unwrap();
    shell.stdin.take().unwrap().write_all(b"cat /dev/shm/a; wc -c < /a\n").unwrap();
    assert_eq!(shell.wait_with_output().unwrap().stdout, b"memory\n25165824\n");
    let [copy] = &server.sandboxes(&Default::default()).await.rows().unwrap()[..] else { panic!() };
    assert_eq!(copy["metadata"], json!({"last-state-of": first}));

    let second = ended("head -c 24m /dev/urandom > /dev/shm/b").await;
    let huge = ended("head -c 50m /dev/urandom > /dev/shm/c").await;
    assert_eq!(
        [is_kept(&first).await, is_kept(&second).await, is_kept(&huge).await],
        [false, true, false]
    );
    assert!(output_of(server.cli().args(["history", &huge])).contains("its team keeps 48"));

    keep("--keep-last-states none");
    server.sandbox_named(copy["sandboxID"].as_str().unwrap()).await.kill().await.unwrap();
    eventually("they are gone, blobs and all", async || server.blobs().len() <= before).await;
    assert!(!is_kept(&second).await);
}
