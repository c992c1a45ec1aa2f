//! Sessions and commands that do what bash at a terminal does.

use std::process::Command;

use aenv_client::{Method, Sandbox};
use aenv_harness::{Image, Seed, Server, Shell, output_of};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::builds::sandbox;
use crate::recovery::model::Dice;

/// A command that has this word never ends, and is interrupted.
const ENDLESS: &str = "endless";

/// Runs each command in one new session, until that ends. Gives the output and the status of each.
async fn in_session(server: &Server, sandbox: &Sandbox, commands: &[&str]) -> Vec<(String, Value)> {
    let ask = async |method, path: String, body: Value| {
        let request = crate::http().request(method, format!("{}{path}", server.url()));
        let request =
            request.header("e2b-sandbox-id", sandbox.id()).header("e2b-sandbox-port", 49983);
        let reply =
            request.header("x-access-token", sandbox.token()).json(&body).send().await.unwrap();
        reply.error_for_status().ok()?.text().await.ok()
    };
    let (session, mut results) = (aenv_types::random_hex::<8>(), Vec::new());
    ask(Method::PUT, format!("/sessions/{session}"), json!({})).await.unwrap();
    for (number, command) in commands.iter().enumerate() {
        let (path, limit) = (
            format!("/commands/{session}-{number}"),
            if command.contains(ENDLESS) { 500 } else { 60_000 },
        );
        let body = json!({"command": command, "session": session, "timeLimitMs": limit});
        if ask(Method::PUT, path.clone(), body).await.is_none() {
            break;
        }
        let state = loop {
            let state = ask(Method::GET, format!("{path}?wait=10"), json!({})).await.unwrap();
            let state: Value = serde_json::from_str(&state).unwrap();
            if state["end"].is_object() {
                break state;
            }
        };
        let output = BASE64_STANDARD.decode(state["stdout"]["data"].as_str().unwrap()).unwrap();
        let end = &state["end"];
        let status =
            if end["outcome"] == "time_limit" { &end["outcome"] } else { &end["exitCode"] };
        results.push((String::from_utf8(output).unwrap(), status.clone()));
    }
    results
}

#[tokio::test]
async fn a_session_goes_on_wherever_bash_at_a_terminal_would() {
    let server = Server::start().await;
    server
        .pull_image(
            &Image::distribution().config(json!({"Env": ["PATH=/opt/env/bin:/bin"]})),
            "bash",
        )
        .await
        .unwrap();
    let sandbox = sandbox(&server, "bash").await;
    let steps = [
        ("set -u", "", json!(0)),
        ("echo $NEVER_SET", "", json!(1)),
        ("set -euo pipefail", "", json!(0)),
        ("test -d /absent && echo found", "", json!(1)),
        ("echo $?", "1\n", json!(0)),
        ("endless() { sleep 600; echo late; }; endless; echo late", "", json!("time_limit")),
        ("echo $PATH; false; echo late", "/opt/env/bin:/bin\n", json!(1)),
    ];

    let commands = Vec::from_iter(steps.iter().map(|step| step.0).chain(["echo ended"]));
    let expected = steps.map(|(_, output, status)| (output.to_owned(), status));
    assert_eq!(in_session(&server, &sandbox, &commands).await, expected);

    assert_eq!(sandbox.sh("sh -lc 'echo $PATH'").await, "/opt/env/bin:/bin");
}

#[tokio::test]
async fn input_that_is_too_large_is_refused_with_a_way_to_send_it() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let input = json!({"process": {"pid": 1}, "input": {"stdin": "AAAA".repeat((28 << 20) / 3)}});

    let refused =
        sandbox.call::<Value>("/process.Process/SendInput", None, &input).await.unwrap_err();

    assert_eq!(refused.error_code(), Some("invalid_argument"));
    assert!(refused.message().contains("in pieces"), "{refused:?}");
}

const COMMANDS: [&str; 48] = [
    "set -e",
    "set -u",
    "set -euo pipefail",
    "set +eu",
    "set -x",
    "set -C",
    "set -f",
    "set -o posix",
    "set -E",
    "shopt -s failglob",
    "false",
    "true",
    "! true",
    "false && echo no",
    "false || echo caught",
    "false | true",
    "(exit 3)",
    "echo $?",
    "echo $NEVER",
    "echo $NEVER; echo same\necho next",
    "echo ${NEVER:?gone}",
    "echo $((1/0))",
    "echo /absent*",
    "absent-program",
    "exec absent-program",
    "cd /absent",
    "cd /tmp; pwd",
    "cat < /absent",
    "fi",
    "readonly R=1",
    "R=2; echo $R",
    "V=value; export W=$V",
    "sh -c 'echo $V $W'",
    "declare -a A=(1 2)",
    "echo ${A[@]-none}",
    "f() { echo in; return 4; }",
    "f",
    "alias g='echo aliased'",
    "g",
    "set -- a b",
    "echo $# ${1-}",
    "trap 'echo failed' ERR",
    "cat <<END\n${V-none}\nEND",
    "sleep 0.1 & wait $!",
    "kill -TERM $$; echo on",
    ". /absent",
    "endless=1; sleep 600; echo late",
    "while :; do : endless; done",
];

#[tokio::test]
#[ignore = "long: it runs a thousand commands twice"]
async fn generated_sessions_give_what_an_interactive_bash_gives() {
    let server = Server::with(Seed::Base, &[]).await;
    let (sandbox, mut dice) = (server.sandbox_with(json!({"timeout": 3600})).await, Dice::seeded());
    let mut differences = Vec::new();
    for _ in 0..120 {
        let commands = Vec::from_iter((0..8).map(|_| COMMANDS[dice.below(COMMANDS.len())]));
        // The host has the bash that `base` was made from.
        let mut terminal = Command::new("python3");
        terminal.env_clear().envs([("PATH", "/usr/bin:/bin"), ("HOME", "/absent")]);
        terminal.args(["-c", include_str!("terminal.py"), ENDLESS, &json!(commands).to_string()]);
        let mut typed: Vec<(String, Value)> =
            serde_json::from_str(&output_of(&mut terminal)).unwrap();
        // As `docs/reference/python.md` says, Ctrl-C runs a trap on `ERR` and a time limit does not.
        typed
            .iter_mut()
            .filter(|it| it.0 == "failed\n" && it.1 == "time_limit")
            .for_each(|it| it.0.clear());

        let ours = in_session(&server, &sandbox, &commands).await;

        if let Some(at) = (0..commands.len()).find(|at| ours.get(*at) != typed.get(*at)) {
            differences.push(format!(
                "{:?}: {:?}, and bash {:?}",
                &commands[..=at],
                ours.get(at),
                typed.get(at)
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
