//! A fault of the platform is never an exit code, and never a part of the output.

use std::io::{BufRead, BufReader, Read};

use aenv_harness::{CRASH, Server, kill};

use super::{Engine, outcome};

const COUNT: &str = "i=0; until test -e /end; do echo $((i += 1)); usleep 2000; done; echo end";

/// Starts a command, and returns once it has written its first line.
fn begun(engine: &Engine, line: &str) -> (std::process::Child, impl Read + use<>) {
    let mut child = engine.spawn(line);
    let mut output = BufReader::new(child.stdout.take().unwrap());
    assert!(!output.fill_buf().unwrap().is_empty());
    (child, output)
}

#[tokio::test]
async fn output_is_whole_across_a_pause_a_fork_and_a_crash_of_the_server() {
    let mut server = Server::start().await;
    let engine = Engine::start(&server);
    let id = engine.ok("run -d --name box tiny sleep 600");
    let commands = [
        format!("exec box sh -c '{COUNT}'"),
        format!("run --rm --name other tiny sh -c '{COUNT}'"),
    ];
    let running = commands.map(|line| begun(&engine, &line));

    engine.ok("pause box");
    engine.ok("unpause box");
    let sandbox = server.sandbox_named(&id).await;
    sandbox.pause().await.unwrap();
    engine.refuses("exec box true", "is paused");
    sandbox.resume().await.unwrap();
    sandbox.fork(1).await.unwrap().remove(0).unwrap();
    server.crash();
    server.restart().await;

    for name in ["box", "other"] {
        engine.ok(&format!("exec -d {name} touch /end"));
    }

    for (child, output) in running {
        let output = std::io::read_to_string(output).unwrap();
        let numbers = String::from_iter((1..output.lines().count()).map(|n| format!("{n}\n")));
        assert!(output == numbers + "end\n", "{output}");
        assert_eq!(outcome(child), (0, String::new(), String::new()));
    }
}

#[tokio::test]
async fn a_killed_vmm_is_an_error_of_the_daemon_and_a_guest_that_crashes_itself_is_an_exit_code() {
    let server = Server::with(aenv_harness::Seed::Tiny, &["--pool-memory=0"]).await;
    let engine = Engine::start(&server);
    engine.ok("run -d --name crashes tiny sleep 600");
    let waiting = engine.spawn("wait crashes");
    assert_eq!(engine.outcome(&format!("exec crashes sh -c 'sleep 1; {CRASH}; sleep 60'")).0, 137);
    assert_eq!(outcome(waiting).1, "137\n");

    let id = engine.ok("run -d tiny sleep 600");
    let waiting = engine.spawn(&format!("wait {id}"));
    let (running, _output) =
        begun(&engine, &format!("exec {id} sh -c 'sleep 1; echo begun; sleep 600'"));
    server.vmms().into_iter().for_each(kill);

    let (code, _, said) = outcome(running);
    assert!(
        code == 1 && said.contains("error from daemon") && said.contains("platform"),
        "{code} {said}"
    );
    let (code, printed, said) = outcome(waiting);
    assert!(code != 0 && printed.is_empty(), "{code} {printed} {said}");
    engine.refuses(&format!("exec {id} true"), "platform");
}
