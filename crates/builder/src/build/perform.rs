//! Carrying out one operation in a guest.

use std::collections::BTreeSet;

use aenv_node::{AgentError, Guest, widest_egress};
use aenv_types::build::guest::{Call, MountSource, Placement, STAGING_DIR, StepMount};
use aenv_types::build::{MOST_CONTEXT_BYTES, ModeChange};
use aenv_types::network::Egress;
use serde_json::json;
use tar::EntryType;

use super::calls::{Bundle, call, fetch};
use super::error::Result;
use super::guests::Guests;
use super::operation::digest;
use super::output::Output;
use super::selection::header;
use super::{ArchiveError, Disk, Files, Log, Mount, Operation, Run, Selection, StepError};

/// Does the operation in the guest at `disk`, and leaves none of its processes or mounts there.
pub(super) async fn perform(guests: &mut Guests, disk: &Disk, operation: &Operation) -> Result<()> {
    let (host, team, log) = (guests.builds.host.clone(), guests.team.clone(), guests.log.clone());
    host.snapshots.stores.check_room()?;
    let mut gathered = Vec::new();
    for files in operation.files() {
        gathered.push(gather(guests, disk, files).await?);
    }
    let egress = widest_egress(&host.config.catalog, &team);
    let guest = guests.at(disk, disk).await?;
    match operation {
        Operation::Copy(_, placement) => {
            place(guest, placement, gathered.into_iter().flatten().collect()).await
        }
        Operation::AddUser(user) => call(guest, Call::AddUser(user.clone()), None).await.map(drop),
        Operation::Run(run) => {
            // In order, so that two steps cannot each wait for the other's.
            let mut locks = Vec::new();
            for id in exclusive_caches(run) {
                locks.push(host.locks.lock_here(&format!("build cache {team} {id}")).await);
            }
            // The team's policy may have changed since the guest was booted.
            guest.set_egress(&if run.offline { Egress::sealed() } else { egress }).await?;
            let mounts = stage(guest, run, gathered).await?;
            execute(guest, run, mounts, &log).await?;
            Ok(guest.forget_mirrors().await?)
        }
    }
}

fn exclusive_caches(run: &Run) -> BTreeSet<&String> {
    let id = |mount| {
        if let &Mount::Cache { ref id, exclusive: true, .. } = mount { Some(id) } else { None }
    };
    run.mounts.iter().filter_map(id).collect()
}

async fn gather(guests: &mut Guests, at: &Disk, files: &Files) -> Result<Vec<Bundle>> {
    let scratch = guests.builds.host.config.scratch.clone();
    let pack = async |selection: Selection, unpacks| {
        let scratch = scratch.clone();
        let packed = tokio::task::spawn_blocking(move || selection.bundles(unpacks, &scratch));
        packed.await.map_err(|error| ArchiveError::Spool(error.into()))?
    };
    Ok(match files {
        Files::Uploaded { selection, unpacks } => pack(selection.clone(), *unpacks).await?,
        Files::Download(download) => {
            pack(download.fetch(guests, at).await?, download.unpacks).await?
        }
        Files::OnDisk { disk, patterns, filter } => {
            let (pack, mut room) =
                (Call::Pack(patterns.clone(), filter.clone()), MOST_CONTEXT_BYTES);
            vec![fetch(guests.at(disk, at).await?, pack, &mut room, &scratch).await?]
        }
        Files::Text { name, text, mode } => {
            vec![single(EntryType::Regular, name, *mode, text.as_bytes())?]
        }
        Files::EmptyDirectory => vec![single(EntryType::Directory, ".", 0, &[])?],
    })
}

fn single(kind: EntryType, name: &str, mode: u32, bytes: &[u8]) -> Result<Bundle> {
    let (mut tar, mut header) =
        (tar::Builder::new(Vec::new()), header(kind, mode, bytes.len() as u64));
    header.set_mtime(aenv_types::now().timestamp().cast_unsigned());
    let written = tar.append_data(&mut header, name, bytes).and_then(|()| tar.into_inner());
    Ok(Bundle::InMemory(written.map_err(|_| ArchiveError::Outside(name.into()))?))
}

async fn place(guest: &Guest, placement: &Placement, bundles: Vec<Bundle>) -> Result<()> {
    for bundle in bundles {
        let replaces = matches!(bundle, Bundle::Unpacked(_));
        call(guest, Call::Place(Placement { replaces, ..placement.clone() }), Some(bundle)).await?;
    }
    Ok(())
}

/// Puts what the mounts show into the guest's memory.
async fn stage(guest: &Guest, run: &Run, gathered: Vec<Vec<Bundle>>) -> Result<Vec<StepMount>> {
    let (mut gathered, mut mounts) = (gathered.into_iter(), Vec::new());
    for (index, mount) in run.mounts.iter().enumerate() {
        let destination = format!("{STAGING_DIR}/{index}");
        let placed = MountSource::Placed(destination.clone());
        let placement = Placement { destination, ..Placement::default() };
        let (source, target, writable) = match mount {
            Mount::Files { target, writable, .. } => {
                place(guest, &placement, gathered.next().unwrap_or_default()).await?;
                (placed, target, *writable)
            }
            Mount::Secret { value, target, mode, uid, gid } => {
                let (owner, mode) = (Some(format!("{uid}:{gid}")), ModeChange::to(*mode));
                let bundle = single(EntryType::Regular, "secret", 0, &value.0)?;
                place(guest, &Placement { owner, mode, ..placement }, vec![bundle]).await?;
                (placed, target, false)
            }
            &Mount::Cache { ref id, ref target, writable, mode, uid, gid, .. } => {
                let name = digest(json!([id, mode, uid, gid]).to_string());
                (MountSource::Cache { name, mode, uid, gid }, target, writable)
            }
            Mount::Memory { target, size } => {
                (MountSource::Memory { size: size.clone() }, target, true)
            }
        };
        mounts.push(StepMount { source, target: target.clone(), writable });
    }
    Ok(mounts)
}

async fn execute(guest: &mut Guest, run: &Run, mounts: Vec<StepMount>, log: &Log) -> Result<()> {
    let enter = Call::Enter { user: run.user.clone(), workdir: run.workdir.clone(), mounts };
    let entered = serde_json::from_value(call(guest, enter, None).await?);
    let entered = entered.map_err(|error| AgentError::Failed(error.to_string()))?;

    let secrets = run.mounts.iter().filter_map(|mount| match mount {
        Mount::Secret { value, .. } => Some(&value.0[..]),
        _ => None,
    });
    let secrets: Vec<_> =
        secrets.chain(run.secret_env.values().map(|value| &value.0[..])).collect();
    let mut output = Output::new(log.clone(), secrets.into_iter());
    let mut env = run.env.clone();
    env.extend(run.uncached_env.clone());
    for (name, value) in &run.secret_env {
        let not_text = |_| StepError::Refused(format!("the secret for {name} is not text"));
        env.insert(name.clone(), String::from_utf8(value.0.clone()).map_err(not_text)?);
    }
    let (program, args) = run.command.split_first().unzip();
    let process = json!({"cmd": program, "args": args, "envs": env, "cwd": run.workdir});
    let on_output = |stream, bytes: &[u8]| output.push(stream, bytes);
    let failure = guest.run_to_end(process, Some(&run.user), on_output).await;
    let output = output.finish();
    if let Some(how) = failure? {
        return Err(StepError::Exit { how, output });
    }

    call(guest, Call::Leave(entered), None).await.map(drop)
}
