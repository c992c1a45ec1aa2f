//! The disk daemon's exports under fio, beside `qemu-storage-daemon`'s or beside each other.

mod fio;
mod image;
mod qemu;
mod report;
mod subjects;

use std::fs;
use std::path::{Path, PathBuf};

use aenv_cli::Global;
use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_disks::Disks;
use aenv_server::daemon::Daemon;
use aenv_server::{claim, export, signals};
use aenv_types::MIB;
use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use tempfile::TempDir;

use self::fio::{Fio, PATTERNS};
use self::image::Image;
use self::report::Report;
use self::subjects::{Subject, Subjects};

/// How many exports read the whole image when the host's memory is measured.
const READERS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Against {
    /// qemu-storage-daemon's FUSE export of a qcow2 chain, and our own of 100 layers
    Qemu,
    /// Our ublk export, used as QEMU does and as Firecracker does
    Ublk,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What to compare the FUSE export with
    #[arg(long, default_value = "qemu", value_name = "WHAT")]
    against: Against,
    /// Where to make the scratch directory, which decides the disk that is measured
    #[arg(long, default_value = "/var/tmp", value_name = "DIR")]
    dir: PathBuf,
    /// The size of the image
    #[arg(long, default_value_t = 256, value_name = "N", value_parser = clap::value_parser!(u64).range(8..=1 << 20))]
    mib: u64,
    /// How long each measurement may take, in milliseconds
    #[arg(long, default_value_t = 400, value_name = "N", value_parser = clap::value_parser!(u32).range(10..))]
    millis: u32,
    /// How many times to measure each thing
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Requests in flight at once; Firecracker has one
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    depth: u32,
}

pub async fn run(args: &Args, global: &Global) -> Result<()> {
    if args.against == Against::Ublk {
        export::ublk("or compare `--against qemu`")?;
    }
    let scratch = scratch(&args.dir)?;
    let data_dir = DataDir::new(Some(scratch.path()))?;
    claim::create(&data_dir)?;
    let stop = signals::stop()?;
    let daemon = Daemon::start(&data_dir, &Default::default(), None).await?;
    let report = tokio::select! {
        report = measure(args, &daemon.disks, &data_dir) => report,
        () = stop => Err(anyhow!("interrupted")),
    };
    let stopped = daemon.stop().await;
    report?.print(global);
    stopped
}

fn scratch(dir: &Path) -> Result<TempDir> {
    const TMPFS: rustix::fs::FsWord = 0x0102_1994;
    let made = fs::create_dir_all(dir).and_then(|()| TempDir::with_prefix_in("aenv-bench-", dir));
    let scratch = made.with_context(|| format!("cannot make a directory in {}", dir.display()))?;
    if rustix::fs::statfs(dir)?.f_type == TMPFS {
        let problem = format!("{} is in memory, so nothing there is ever cold", dir.display());
        return Err(hinted(problem, "name a directory on a disk with --dir"));
    }
    Ok(scratch)
}

async fn measure(args: &Args, disks: &Disks, data_dir: &DataDir) -> Result<Report> {
    let compared = match args.against {
        Against::Qemu => [Subject::Fuse, Subject::FuseDeep, Subject::Qemu],
        Against::Ublk => [Subject::Fuse, Subject::UblkDirect, Subject::UblkCached],
    };
    let fio = Fio { bytes: args.mib * MIB, millis: args.millis, depth: args.depth };
    let image = Image::random(&data_dir.path().join("image"), fio.bytes)?;
    let subjects = Subjects::prepare(&compared, disks, data_dir, image).await?;
    let mut report = Report::new(args, subjects.chain.as_ref().map(|chain| chain.aio));

    let bar = ProgressBar::new(u64::from(args.rounds) * (PATTERNS.len() * compared.len()) as u64);
    for round in 0..args.rounds as usize {
        for pattern in PATTERNS {
            // Taking turns, and going first in turn, gives all the same noise.
            for &subject in compared.iter().cycle().skip(round).take(compared.len()) {
                let exported = subjects.export(subject).await?;
                subjects.drop_from_cache()?;
                let speeds =
                    fio.cold_then_warm(exported.path(), pattern, subject.is_direct()).await?;
                exported.release().await?;
                report.add(pattern, subject, speeds);
                bar.inc(1);
            }
        }
    }
    bar.finish_and_clear();
    for subject in compared.into_iter().filter(|&subject| subject != Subject::Qemu) {
        report.add_costs(subject, subjects.time_exports(subject).await?);
        if args.against == Against::Ublk {
            report.add_copies(subject, subjects.copies_in_memory(subject, &fio, READERS).await?);
        }
    }
    Ok(report)
}

/// The error for a program that could not be started.
fn not_started(program: &str, package: &str, error: &std::io::Error) -> anyhow::Error {
    let hint = format!("`apt-get install {package}` provides it");
    hinted(format!("cannot run {program}: {error}"), hint)
}
