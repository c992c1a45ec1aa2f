//! `aenv doctor`.

mod verify;

use std::process::ExitCode;

use aenv_cli::data_dir::DataDir;
use aenv_cli::local::LocalServer;
use aenv_cli::{Global, Output, failure};
use aenv_setup::{Bundle, Check, Kernel, Outcome};
use aenv_types::{RuntimeKind, causes};
use anyhow::Result;
use serde_json::json;

use crate::runtime;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: runtime::Args,
    /// Also start, fork, pause, confine and store a sandbox of this template, on the running server
    #[arg(long, value_name = "TEMPLATE", num_args = 0..=1, default_missing_value = "base")]
    verify: Option<String>,
}

pub async fn run(args: &Args, data_dir: &DataDir, global: &Global) -> Result<ExitCode> {
    let mut checks = aenv_setup::checks();
    let kernel = Kernel::load(&data_dir.kernel());
    let bundled = Bundle::find(Bundle::kernel).and_then(|dir| Kernel::load(&dir).ok());
    let outcome = match (&kernel, bundled) {
        (Ok(kernel), _) => Outcome::Ok(kernel.release.clone()),
        (Err(_), Some(kernel)) => Outcome::Ok(format!("{}, from the package", kernel.release)),
        (Err(error), None) => {
            Outcome::Failure { problem: causes(error), mend: "run `sudo aenv setup`".into() }
        }
    };
    checks.push(Check { name: "guest kernel", outcome });
    let outcome = runtime_outcome(&args.runtime, data_dir, kernel.ok().as_ref()).await;
    checks.push(Check { name: "runtime", outcome });
    let server = LocalServer::on(data_dir.clone()).map_or("not running".into(), |it| it.url);
    let outcome = Outcome::Ok(format!("{server}, on {}", data_dir.path().display()));
    checks.push(Check { name: "server", outcome });
    if let Some(template) = &args.verify {
        checks.extend(verify::run(template, data_dir, global).await);
    }

    let rows = checks.iter().map(|Check { name, outcome }| match outcome {
        Outcome::Ok(detail) => (name, "ok", detail, None),
        Outcome::Warning { problem, mend } => (name, "warning", problem, Some(mend)),
        Outcome::Failure { problem, mend } => (name, "failure", problem, Some(mend)),
    });
    if global.output == Some(Output::Json) {
        let rows = rows.map(|(name, status, detail, mend)| json!({"name": name, "status": status, "detail": detail, "mend": mend}));
        println!("{:#}", json!(rows.collect::<Vec<_>>()));
    } else {
        let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for (name, status, detail, mend) in rows {
            println!("{status:7}  {name:width$}  {detail}");
            mend.inspect(|mend| println!("{:7}  {:width$}  hint: {mend}", "", ""));
        }
    }
    let failed = checks.iter().any(|check| matches!(check.outcome, Outcome::Failure { .. }));
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn runtime_outcome(
    args: &runtime::Args,
    data_dir: &DataDir,
    kernel: Option<&Kernel>,
) -> Outcome {
    let choice = match runtime::choose(args, data_dir, kernel).await {
        Ok(choice) => choice,
        Err(error) => {
            let mend = failure::hint(&error).unwrap_or("choose another with --runtime").to_owned();
            return Outcome::Failure { problem: causes(error.as_ref()), mend };
        }
    };
    let platform = choice.runtimes.usual.platform();
    let mut detail = format!("{} {}, because {}", platform.runtime, platform.version, choice.why);
    let vm = choice.runtimes.booting(true).map(|vm| vm.platform().runtime);
    if !platform.runtime.is_vm() {
        let gets = vm.map_or("cannot start without QEMU".into(), |vm| format!("get {vm}"));
        detail = format!("{detail}; sandboxes that need a real kernel or have volumes {gets}");
    }
    if vm == Some(RuntimeKind::QemuEmulated) {
        detail = format!("{detail}; {}", runtime::EMULATION_NOTICE);
    }
    match choice.mend {
        Some(mend) => Outcome::Warning { problem: detail, mend },
        None => Outcome::Ok(detail),
    }
}
