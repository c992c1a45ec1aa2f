//! What Docker's commands mean for a container.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use aenv_harness::{Internet, Server, Shell, cache, eventually, output_of};

use super::{Engine, RUN, outcome};
use crate::http;

#[tokio::test]
async fn a_run_gives_its_output_its_input_and_its_exit_code_and_leaves_nothing() {
    let server = Server::start().await;
    let engine = Engine::start(&server);
    assert_eq!(engine.socket().metadata().unwrap().mode() & 0o777, 0o600);

    let ran = engine.outcome("run --rm tiny sh -c 'echo out; echo err >&2; sleep 600 & exit 7'");
    assert_eq!(ran, (7, "out\n".into(), "err\n".into()));
    let options = "-e A=b --user 12:34 -w /new/dir --ulimit nofile=77:99 --entrypoint sh";
    let script = "echo $A $(id -u):$(id -g) $PWD $(ulimit -n) ${USER-none}";
    assert_eq!(
        engine.ok(&format!("run --rm {options} tiny -c '{script}'")),
        "b 12:34 /new/dir 77 none"
    );
    let lines = "0123456789abcde\n".repeat(1 << 20);
    assert!(
        engine.with_input("run --rm -i tiny cat", lines.as_bytes()) == (0, lines, String::new())
    );
    assert_eq!(engine.outcome("run --rm tiny absent").0, 127);
    assert_eq!(engine.outcome("run --rm tiny /bin").0, 126);
    engine.refuses("run --rm tiny", "no command specified");
    assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_terminal_works_in_a_run_and_in_an_exec() {
    let server = Server::start().await;
    let engine = Engine::start(&server);
    engine.ok("run -d --name box tiny sleep 600");
    let typist = r#"
import os, pty, sys, fcntl, termios, struct
pid, terminal = pty.fork()
if pid == 0:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
    os.execv(sys.argv[1], sys.argv[1:])
seen = b""
for wanted, typed in [(b"/ # ", b"stty size\n"), (b"31 97", b"echo $((6 * 7)); sleep 600\n"), (b"42", b"\x03"), (b"/ # ", b"exit 3\n")]:
    while wanted not in seen:
        seen += os.read(terminal, 4096)
    seen = b""
    __import__("time").sleep(0.5)
    os.write(terminal, typed)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#;
    for words in [["run", "--rm", "-it", "tiny", "sh"], ["exec", "-i", "-t", "box", "sh"]] {
        let mut python = Command::new("python3");
        python.envs(engine.variables()).args(["-c", typist]).arg(cache().join("docker/bin/docker"));
        assert_eq!(output_of(python.args(words)), "3\n");
    }
}

#[tokio::test]
async fn a_container_keeps_its_files_and_its_log_across_a_stop_and_ends_with_its_main_process() {
    let server = Server::start().await;
    let engine = Engine::start(&server);
    let script =
        "echo run >> /count; wc -l < /count; trap \"exit 5\" TERM; while :; do sleep 0.1; done";
    let id = engine.ok(&format!("create --name box --label of=test tiny sh -c '{script}'"));
    assert_eq!(engine.inspect("box", ".State.Status"), "created");
    engine.refuses("create --name box tiny true", "already in use");
    engine.refuses("exec box true", "is not running");

    engine.ok(&format!("start {:.12}", id));
    let mut following = engine.spawn("logs -f box");
    let mut lines = BufReader::new(following.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "1");
    engine.ok("exec -d box sleep 601");
    engine.refuses("rm box", "is running");
    engine.ok("stop box");
    assert_eq!((lines.next(), outcome(following).0), (None, 0));
    assert_eq!((engine.ok("wait box"), engine.ok("ps -q")), ("5".into(), String::new()));
    let listed = engine
        .ok("ps -a --filter label=of=test --filter name=^bo --format '{{.Names}} {{.State}}'");
    assert_eq!(listed, "box exited");

    eventually("it holds no memory", async || {
        server.sandbox_named(&id).await.info().await.unwrap().listed.asleep
    })
    .await;
    assert_eq!(engine.ok("logs box"), "1");
    engine.ok("restart box");
    eventually("it has run twice", async || engine.ok("logs box") == "1\n2").await;
    assert_eq!(engine.ok("logs --tail 1 box"), "2");
    assert!(
        engine
            .ok("logs --timestamps box")
            .lines()
            .all(|line| line.starts_with("20") && line.contains("Z "))
    );
    assert!(!engine.ok("exec box ps").contains("601"));

    engine.ok("pause box");
    assert_eq!(engine.inspect("box", ".State.Status"), "paused");
    engine.refuses("exec box true", "is paused");
    engine.ok("unpause box");
    engine.ok("kill box");
    assert_eq!(engine.inspect("box", ".State.ExitCode"), "137");
    engine.ok("rm box");
    engine.refuses("inspect box", "o such object");
}

#[tokio::test]
async fn an_exec_has_its_own_user_directory_input_and_code_and_cannot_end_an_idle_main_process() {
    let server = Server::start().await;
    let engine = Engine::start(&server);
    engine.ok("run -d --rm --name box -e A=outer -e B=kept tiny sleep 600");

    let script = "echo $A $B $(id -u) $PWD; wc -c >&2; exit 9";
    let ran = engine.with_input(
        &format!("exec -i -e A=inner -u 5 -w /bin box sh -c '{script}'"),
        &vec![0; 3_000_000],
    );
    assert_eq!(ran, (9, "inner kept 5 /bin\n".into(), "3000000\n".into()));
    assert_eq!(engine.outcome("exec box sh -c 'kill -USR1 $$'").0, 138);
    assert_eq!(engine.outcome("exec box absent").0, 127);
    assert_eq!(engine.outcome("exec box /bin/bash").0, 127);

    engine.ok("exec box killall sleep");
    assert_eq!(engine.ok("exec box sh -c 'sleep 0.5; echo alive'"), "alive");
    engine.ok("stop box");
    eventually("it has gone", async || engine.ok("ps -aq").is_empty()).await;
}

#[tokio::test]
async fn files_are_copied_both_ways_with_their_modes_and_links_also_while_it_is_stopped() {
    let server = Server::start().await;
    let engine = Engine::start(&server);
    let dir = engine.dir.path();
    fs::create_dir_all(dir.join("tree/deep")).unwrap();
    fs::write(dir.join("tree/deep/a file"), "text").unwrap();
    symlink("deep/a file", dir.join("tree/link")).unwrap();
    output_of(Command::new("chmod").args(["4750", "tree/deep/a file"]).current_dir(dir));
    engine.ok("create --name box tiny sleep 600");

    engine.ok("cp tree box:/copy");
    engine.ok("cp tree/. box:/dev/shm");
    engine.ok("start box");
    assert_eq!(engine.ok("exec box stat -Lc '%a %s' /copy/link /dev/shm/link"), "4750 4\n4750 4");
    engine.ok("stop box");
    for line in
        ["box:/copy back", "box:/copy/. flat", "box:/copy/link same", "-L box:/dev/shm/link plain"]
    {
        engine.ok(&format!("cp {line}"));
    }
    for copy in ["back", "flat"] {
        output_of(
            Command::new("diff").args(["-r", "--no-dereference", "tree", copy]).current_dir(dir),
        );
    }
    assert!(dir.join("same").is_symlink() && !dir.join("plain").is_symlink());
    assert_eq!(fs::read_to_string(dir.join("plain")).unwrap(), "text");
    engine.refuses("cp box:/absent here", "/absent");
    engine.refuses("cp tree box:/absent/below", "/absent");
}

#[tokio::test]
async fn limits_ports_and_the_network_hold_and_what_cannot_is_refused_by_name() {
    let _internet = Internet::start();
    let server = Server::start().await;
    let engine = Engine::start(&server);

    let id = engine
        .ok("run -d --name web --memory 300m --cpus 2 -p 80 -p 4080:80 tiny httpd -f -h /etc");
    let size = server.sandbox_named(&id).await.info().await.unwrap().listed;
    assert_eq!((size.cpu_count, size.memory_mb), (2, 300));
    let addresses = engine.ok("port web 80");
    assert_eq!(addresses.lines().filter(|it| it.starts_with("127.0.0.1:")).count(), 2);
    for address in addresses.lines() {
        let get =
            async || http().get(format!("http://{address}/hostname")).send().await?.text().await;
        eventually("it serves", async || get().await.is_ok_and(|text| text == "sandbox\n")).await;
    }
    let direct =
        http().get(server.url()).header("e2b-sandbox-id", &id).header("e2b-sandbox-port", 80);
    assert_eq!(direct.send().await.unwrap().status(), 403);
    engine.refuses("run --rm -p 4080:80 tiny true", "cannot publish a port on 127.0.0.1:4080");

    let reach = "tiny wget -qO- http://198.51.100.7/";
    assert_eq!(engine.outcome(&format!("run --rm {reach}")).0, 0);
    assert_eq!(engine.outcome(&format!("run --rm --network none {reach}")).0, 1);

    for (option, name) in [
        ("-v /tmp:/tmp", "Binds"),
        ("--mount type=tmpfs,dst=/x", "Mounts"),
        ("--device /dev/null", "Devices"),
        ("--gpus all", "DeviceRequests"),
        ("--network shared", "shared"),
        ("--privileged", "Privileged"),
        ("--read-only", "ReadonlyRootfs"),
        ("--cap-drop ALL", "CapDrop"),
        ("--restart always", "RestartPolicy"),
        ("-p 53:53/udp", "53/udp"),
        ("-p 0.0.0.0:81:81", "loopback"),
        ("--platform linux/arm64", "arm64"),
    ] {
        engine.refuses(&format!("run {option} tiny true"), name);
    }
    engine.refuses("network create shared", "/networks/create is not supported");
    assert_eq!(engine.ok("ps -aq --no-trunc"), id);
}

#[tokio::test]
async fn a_container_is_a_sandbox_of_a_run_that_outlives_its_engine_and_can_be_forked() {
    let server = Server::start().await;
    let mut engine = Engine::start(&server);
    let stranger = server.sandbox().await;
    let id = engine.ok("run -d --name web -p 4080:80 tiny httpd -f -h /dev/shm");
    engine.ok("run -d --rm --name short tiny sh -c 'until test -e /end; do sleep 0.1; done'");
    let short = server.sandbox_named(&engine.inspect("short", ".Id")).await;
    engine.ok("exec web sh -c 'echo kept > /dev/shm/file'");

    engine.replace(&server);
    short.run("touch /end").await.unwrap();
    eventually("one is left", async || engine.ok("ps -a --format {{.Names}}") == "web").await;
    assert_eq!(
        http().get("http://127.0.0.1:4080/file").send().await.unwrap().text().await.unwrap(),
        "kept\n"
    );

    let child = server.sandbox_named(&id).await.fork(1).await.unwrap().remove(0).unwrap();
    assert_eq!(engine.ok(&format!("exec {} cat /dev/shm/file", child.id())), "kept");
    engine.ok(&format!("stop {}", child.id()));
    assert_eq!(engine.ok("ps --format {{.Names}}"), "web");
    let history = server.history(&id).await.unwrap();
    assert!(serde_json::json!(history).to_string().contains("echo kept"));

    engine.refuses(&format!("kill {}", stranger.id()), "No such container");
    output_of(server.cli().args(["run", "delete", RUN]));
    assert_eq!(
        (engine.ok("ps -aq"), stranger.sh("echo spared").await),
        (String::new(), "spared".into())
    );
}

#[tokio::test]
#[ignore = "long: it needs memory and time for 64 guests"]
async fn sixty_four_containers_run_from_one_socket() {
    let server = Server::start().await;
    let engine = Engine::start(&server);
    let all = |line: &dyn Fn(u32) -> String| {
        let children = Vec::from_iter((0..64).map(|n| engine.spawn(&line(n))));
        Vec::from_iter(children.into_iter().map(outcome))
    };
    assert!(
        all(&|n| format!("run -d --name c{n} -e N={n} tiny sleep 3600")).iter().all(|it| it.0 == 0)
    );
    assert_eq!(engine.ok("ps -q").lines().count(), 64);
    let expected = Vec::from_iter((0..64).map(|n| (n, format!("{n}\n"), String::new())));
    assert_eq!(all(&|n| format!("exec c{n} sh -c 'echo $N; exit $N'")), expected);
    assert!(all(&|n| format!("rm -f c{n}")).iter().all(|it| it.0 == 0));
    assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
}
