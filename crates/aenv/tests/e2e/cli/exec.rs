//! `exec` and `port-forward`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::{Command, Stdio};

use aenv_harness::{Background, Server, Shell, eventually};
use rustix::process::{Pid, Signal, kill_process};

use super::{Cli, fed, noise};

/// Starts it, and waits for its first line.
fn begun(mut command: Command) -> (Background, BufReader<impl Read>, String) {
    let mut process = Background::spawn(command.stdout(Stdio::piped()).stderr(Stdio::null()));
    let (mut output, mut line) = (BufReader::new(process.0.stdout.take().unwrap()), String::new());
    output.read_line(&mut line).unwrap();
    (process, output, line.trim_end().to_owned())
}

#[tokio::test]
async fn a_program_gets_its_arguments_and_input_and_gives_its_outputs_and_code() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let id = sandbox.id();

    let words = server.ok(&["exec", id, "printf", "[%s]", "a b", "$HOME", "*", "", "-o", "--help"]);
    assert_eq!(words, "[a b][$HOME][*][][-o][--help]");

    let bytes = noise(1_500_000);
    let both = fed(&mut server.aenv(&["exec", id, "sh", "-c", "tee /dev/stderr; exit 42"]), &bytes);
    assert_eq!(both.status.code(), Some(42));
    assert!(both.stdout == bytes && both.stderr == bytes);
    let unread = fed(&mut server.aenv(&["exec", id, "head", "-c", "3"]), &bytes);
    assert_eq!((unread.status.code(), &unread.stdout[..]), (Some(0), &bytes[..3]));

    let script = "echo $(id -u) $PWD $GIVEN $PASSED";
    let options = ["--user", "1234", "--cwd", "/bin", "-e", "GIVEN=a=b", "-e", "PASSED"];
    let mut command = server.aenv(&[&["exec", id], &options[..], &["sh", "-c", script]].concat());
    assert_eq!(fed(command.env("PASSED", "on"), b"").stdout, b"1234 /bin a=b on\n");

    let on_terminal = fed(&mut server.aenv(&["exec", "-t", id, "sh", "-c", "tty; wc -c"]), b"abc");
    let shown = String::from_utf8(on_terminal.stdout).unwrap();
    assert!(shown.contains("/dev/pts/") && shown.ends_with("3\r\n"), "{shown:?}");

    server.fails(&["exec", id, "sh", "-c", "kill -9 $$"], 137, "");
    server.fails(&["exec", id, "nothing"], 127, "cannot run 'nothing'");
    server.fails(&["exec", id, "/no/thing"], 127, "does not exist");
    server.fails(&["exec", id, "/etc/hosts"], 126, "Permission denied");
    server.fails(&["exec", "--cwd", "/nowhere", id, "true"], 125, "'/nowhere' does not exist");
    server.fails(&["exec", "--user", "ghost", id, "true"], 125, "'ghost' does not exist");
    server.fails(&["exec", "nosuch", "true"], 125, "there is no sandbox `nosuch`");
}

#[tokio::test]
async fn a_program_ends_with_ctrl_c_with_its_reader_or_with_its_sandbox() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let script = |script| begun(server.aenv(&["exec", sandbox.id(), "sh", "-c", script]));
    let ctrl_c =
        |process: &Background| kill_process(Pid::from_child(&process.0), Signal::INT).unwrap();
    let ends = async |program: &str| {
        let pids = format!("pidof {program} || true");
        eventually("it is gone", async || sandbox.sh(&pids).await.is_empty()).await;
    };

    let (mut process, ..) = script("sleep 1000 | (echo ready; cat)");
    ctrl_c(&process);
    assert_eq!(process.0.wait().unwrap().code(), Some(130));
    ends("sleep").await;

    let (mut process, output, _) =
        script("trap 'echo no' INT; echo ready; while :; do sleep 1; done");
    ctrl_c(&process);
    assert_eq!(output.lines().next().unwrap().unwrap(), "no");
    ctrl_c(&process);
    assert_eq!(process.0.wait().unwrap().code(), Some(130));
    ends("sleep").await;

    let (mut process, output, _) = script("exec yes");
    drop(output);
    assert_eq!(process.0.wait().unwrap().code(), Some(141));
    ends("yes").await;

    let (mut process, _output, _) = script("echo ready; sleep 1000");
    sandbox.kill().await.unwrap();
    assert_eq!(process.0.wait().unwrap().code(), Some(125));
}

#[tokio::test]
async fn a_forwarded_port_carries_bytes_both_ways() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let (mut forward, _output, line) =
        begun(server.aenv(&["port-forward", sandbox.id(), "0:7000"]));
    let (address, target) = line.split_once(" -> ").unwrap();
    assert_eq!(target, format!("{}:7000", sandbox.id()));
    let exchange = |bytes: &[u8]| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), Vec::new());
        let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
        let _ = stream.read_to_end(&mut reply);
        reply
    };

    assert_eq!(exchange(b"nobody listens yet"), b"");
    sandbox.sh("nc -ll -p 7000 -e cat > /dev/null 2>&1 &").await;
    eventually("it listens", async || exchange(b"hello") == b"hello").await;
    assert!(exchange(&noise(50_000)) == noise(50_000));

    let taken = format!("{}:7000", address.rsplit(':').next().unwrap());
    server.fails(&["port-forward", sandbox.id(), &taken], 1, "cannot listen on");
    server.fails(&["port-forward", sandbox.id(), "70000"], 2, "from 1 to 65535");
    sandbox.kill().await.unwrap();
    exchange(b"gone");
    assert_eq!(forward.0.wait().unwrap().code(), Some(1));
}
