//! `aenv setup`, `aenv doctor` and `aenv bench`.

use aenv_harness::{Seed, Server, Shell, output_of};
use serde_json::Value;

use crate::replies::AsRows;

#[tokio::test]
async fn setup_makes_a_base_like_e2bs_and_is_safe_to_repeat() {
    let server = Server::with(Seed::Base, &[]).await;
    let before = (server.templates().await.rows().unwrap(), server.blobs());

    // There is no route out here, so it also fetches nothing.
    output_of(server.cli().arg("setup"));

    assert_eq!((server.templates().await.rows().unwrap(), server.blobs()), before);
    let sandbox = server.sandbox().await;
    assert_eq!(sandbox.sh("echo $USER $PWD $(sudo id -u) 2>&1").await, "user /home/user 0");
    sandbox.sh("type python python3 pip node npm yarn git gh curl gcc make socat ss pgrep mount nano wget ssh jq file && touch /code/a /usr/local/a").await;
}

#[tokio::test]
async fn doctor_names_the_runtime_and_says_how_to_mend_what_is_missing() {
    let server = Server::start().await;
    let row = |report: &[u8], name: &str| {
        serde_json::from_slice::<Vec<Value>>(report)
            .unwrap()
            .into_iter()
            .find(|row| row["name"] == name)
            .unwrap()
    };
    let report = output_of(server.cli().args(["doctor", "--output", "json"]));
    let runtime = server.info().await.unwrap().platform.runtime.to_string();
    let detail = row(report.as_bytes(), "runtime")["detail"].as_str().unwrap().to_owned();
    assert!(detail.starts_with(&runtime) && detail.contains("because"), "{detail}");

    let unprepared = server
        .cli()
        .args(["doctor", "--output", "json", "--data-dir", "/no/such/dir"])
        .output()
        .unwrap();
    assert!(!unprepared.status.success());
    assert_eq!(row(&unprepared.stdout, "guest kernel")["mend"], "run `sudo aenv setup`");
}

#[tokio::test]
async fn doctor_verifies_real_sandboxes_and_finds_a_host_that_guests_can_reach() {
    let mut server = Server::start().await;
    output_of(std::process::Command::new("ip").args([
        "address",
        "add",
        "198.51.100.1/32",
        "dev",
        "lo",
    ]));
    let failures = |server: &Server, template: &str| {
        let done =
            server.cli().args(["doctor", "--output=json", "--verify", template]).output().unwrap();
        let rows: Vec<Value> = serde_json::from_slice(&done.stdout).unwrap();
        let steps = rows.iter().skip_while(|row| row["name"] != "start");
        let failed = Vec::from_iter(
            steps.clone().filter(|row| row["status"] != "ok").map(|row| row["detail"].to_string()),
        );
        assert_eq!(done.status.success(), failed.is_empty(), "{rows:#?}");
        (steps.count(), failed.concat())
    };

    assert_eq!(failures(&server, "tiny"), (5, String::new()));
    assert!(failures(&server, "absent").1.contains("absent"));
    server.stop();
    server.restart_with(&["--allow-private", "198.51.100.1"]).await;
    assert_eq!(failures(&server, "tiny").1, r#""a guest reached this host at 198.51.100.1""#);
    assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
}

#[tokio::test]
async fn emulation_says_that_it_is_slow_and_no_boundary() {
    let server = Server::with(Seed::Tiny, &["--runtime", "emulated"]).await;
    let log = std::fs::read_to_string(server.dir().join("log")).unwrap();
    assert!(log.contains("slower") && log.contains("no security boundary"), "{log}");
}

#[tokio::test]
async fn bench_gives_each_measure_beside_its_baseline_and_leaves_nothing() {
    aenv_harness::needs_vm(
        "its baselines are containers, which need bash and have a test of their own",
    );
    let server = Server::start().await;
    let plot = server.dir().join("plot.svg");
    let report = output_of(server.cli().args([
        "bench",
        "--template",
        "tiny",
        "--samples",
        "1",
        "--starts",
        "1",
        "--plot",
        plot.to_str().unwrap(),
        "--output",
        "json",
    ]));
    let report: Value = serde_json::from_str(&report).unwrap();

    let median = |name: &str| report["measures"][name]["p50_ms"].as_f64().unwrap();
    for name in [
        "start",
        "pooled_start",
        "pause",
        "resume_to_vcpus",
        "snapshot",
        "fork",
        "rollback",
        "command",
    ] {
        let row = &report["measures"][name];
        let ratio = median(name) / median(row["baseline"].as_str().unwrap());
        assert!(ratio > 0.0 && (row["ratio"].as_f64().unwrap() - ratio).abs() < 1e-6, "{report}");
    }
    let phases = report["measures"]["pause"]["phases_ms"].as_array().unwrap();
    let in_phases: f64 = phases.iter().map(|phase| phase[1].as_f64().unwrap()).sum();
    assert!(phases.len() > 3 && in_phases < median("pause"), "{report}");
    assert!(std::fs::read_to_string(plot).unwrap().contains(">start, pooled</text>"));
    assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
    assert!(server.snapshots(None).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "long: it unpacks `base` for the containers that it compares with"]
async fn under_gvisor_bench_compares_with_runc_and_runsc_and_a_small_change_stores_little() {
    aenv_harness::needs_gvisor();
    let server = Server::with(Seed::Base, &[]).await;
    let report =
        output_of(server.cli().args("bench --samples 1 --starts 1 --output json".split(' ')));
    let report: Value = serde_json::from_str(&report).unwrap();

    for name in ["pooled_start_to_first_result", "resume_to_first_result", "pause"] {
        assert!(
            report["measures"][name]["baseline"].as_str().unwrap().starts_with("run"),
            "{report}"
        );
    }
    let figures = report["figures"].as_array().unwrap();
    let stored = figures.iter().find(|it| it["name"] == "second snapshot, 1 MiB of 512 changed");
    assert!(stored.unwrap()["value"].as_f64().unwrap() < 10.0, "{report}");
}

#[tokio::test]
#[ignore = "it prints figures, for `AENV_LAB_TESTS=bench_prints scripts/test --lab on_firecracker`"]
async fn bench_prints_firecrackers_ratios_and_phases() {
    use std::io::Write;

    let server = Server::start().await;
    let flags = "bench --template tiny --samples 9 --starts 9 --rate 12 --output table";
    let table = output_of(server.cli().args(flags.split(' ')));

    // Past the test runner, which keeps what a test that passes has printed.
    std::io::stderr().write_all(table.as_bytes()).unwrap();
    let expected = ["x bare Diff save ", "x bare Diff save, 64 MiB", "x 8 bare", "load ", "agent "];
    assert!(expected.iter().all(|words| table.contains(words)));
}

#[tokio::test]
#[ignore = "long: it compiles under emulation"]
async fn the_benchmark_of_rollouts_compares_each_kind_of_work_with_runc() {
    let server = Server::with(Seed::Base, &[]).await;
    let context = tempfile::tempdir().unwrap();
    let dockerfile = "FROM base\nUSER root\nWORKDIR /project\nRUN cp -r /usr/lib/python3*/json .\n";
    std::fs::write(context.path().join("Dockerfile"), dockerfile).unwrap();
    output_of(server.cli().arg("build").arg(context.path()).args(["--name", "project"]));
    let bench = |tests: &str| {
        let flags = "bench rollouts --template project --samples 1 --steps 5 --output json --tests";
        server.cli().args(flags.split(' ')).arg(tests).output().unwrap()
    };

    let refused = bench("echo no tests here; false");
    assert!(String::from_utf8_lossy(&refused.stderr).contains("no tests here"), "{refused:?}");
    let ran = bench("python3 -c 'import json; assert json.__file__.startswith(\"/project\")'");

    assert!(ran.status.success(), "{ran:?}");
    let report: Value = serde_json::from_slice(&ran.stdout).unwrap();
    let bare = if report["platform"]["runtime"] == "gvisor" { "runsc" } else { "runc" };
    for name in ["tests", "compile", "git", "spawns", "episode"] {
        let row = &report["measures"][name];
        assert_eq!(row["baseline"], format!("{bare}_{name}"));
        assert!(row["ratio"].as_f64().unwrap() > 0.0, "{report}");
    }
    let episode_ms = report["measures"]["episode"]["p50_ms"].as_f64().unwrap();
    let hourly = report["figures"].as_array().unwrap().iter().find(|it| it["name"] == "episodes");
    let hourly = hourly.unwrap()["value"].as_f64().unwrap();
    assert!((hourly * episode_ms - 3_600_000.0).abs() < 1.0, "{report}");
    assert!(server.sandboxes(&Default::default()).await.unwrap().is_empty());
    assert!(!output_of(std::process::Command::new("runc").arg("list")).contains("aenv-bench"));
}
