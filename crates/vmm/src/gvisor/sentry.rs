//! One process of gVisor's kernel, which gVisor calls the sentry.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::{MemoryRegion, Platform, random_bytes};
use async_trait::async_trait;
use rustix::fs::{CWD, MemfdFlags, Mode, OFlags};
use rustix::mount::OpenTreeFlags;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::checkpoint::{self, Slots, Streams};
use super::command::{self, CHANGES_FD, CONTAINER, INIT, PROGRAM, PROGRAM_FD};
use super::control::{self, Connection};
use super::{AgentPort, Gvisor, affinity};
use crate::error::{CALL_LIMIT, SAVE_LIMIT, within};
use crate::jail::{self, CONSOLE, Jail};
use crate::meter::{descendants, taken};
use crate::spawn::{Descriptors, spawn};
use crate::{
    AdoptError, CallError, Files, Pages, Process, Restore, SaveError, Saved, Spec, StartError,
    Started, Vm, Waiting, confine,
};

/// Files beside the jail's root.
const PASSWORD: &str = "password";
/// It is there while the guest is stopped. gVisor cannot be asked that, and counts its pauses.
const STOPPED: &str = "stopped";

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub(super) fn memory_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("gvisor", MemfdFlags::CLOEXEC)?.into())
}

/// A kernel that has its network, and no guest yet.
#[derive(Debug)]
pub(super) struct Unborn {
    process: Process,
    platform: Platform,
    scratch: PathBuf,
    /// The sockets on which it will ask a file server for each disk.
    disks: Vec<UnixStream>,
    mapped: Option<(PathBuf, Streams, Slots)>,
}

impl Unborn {
    pub async fn spawn(
        gvisor: &Gvisor,
        spec: &Spec<'_>,
        threads: u32,
        drives: usize,
        room: u64,
    ) -> Result<Self, StartError> {
        let mut jail = spec.jails.create(Path::new("root")).map_err(StartError::Jail)?;
        jail.holds_kernel = true;
        let (scratch, user) = (spec.jails.scratch(), spec.uid);
        let given =
            Given::make(gvisor, &jail, &scratch, 1 + drives, room).map_err(StartError::Jail)?;
        let Given { mut first, last, mut disks, mut ready } = given;
        let (send_link, link) = std::sync::mpsc::sync_channel(1);
        let prepare = move |jail: &Jail| {
            // gVisor empties a pipe that it can read at each checkpoint, so these are for writing alone.
            let console = || File::options().write(true).open(jail.dir.join(CONSOLE));
            first.extend([console()?.into(), console()?.into()].into_iter().chain(last));
            let _ = send_link.send(aenv_net::replace_tap()?);
            user.map_or(Ok(()), |_| confine::begin(&jail.root))?;
            affinity::narrow().map(|()| Descriptors { input: None, more: first, user })
        };
        let process =
            spawn(command::build(spec.machine, threads, 1 + drives), jail, spec, prepare).await?;
        let link = link.try_recv().map_err(|error| StartError::Jail(io::Error::other(error)))?;

        let (root, socket) = (process.jail.root.clone(), disks.remove(0));
        let shown = blocking(move || show(&socket, &root));
        let started = within(CALL_LIMIT, "boot", async {
            ready.read_u8().await?;
            control::call(
                &process.jail.dir,
                "Network.CreateLinksAndRoutes",
                command::network(),
                &[link.as_fd()],
            )
            .await
        });
        let (shown, started) = tokio::join!(shown, started);
        process.explain(started).await?;
        shown.map_err(StartError::Files)?;
        affinity::widen(process.pid()).map_err(StartError::Jail)?;
        if user.is_some() {
            // It may have started a process before it was put under its limits. The rest come from that one.
            let (pid, group) = (process.pid(), process.jail.cgroup());
            let limit = move || {
                group.map_or(Ok(()), |it| {
                    descendants(pid).into_iter().try_for_each(|pid| it.add(pid))
                })
            };
            confine::finish(&process, limit).await.map_err(StartError::Jail)?;
        }
        Ok(Self { process, platform: gvisor.platform.clone(), scratch, disks, mapped: None })
    }

    async fn show_disks(&mut self, files: &Files<'_>) -> io::Result<()> {
        let paths = Vec::from_iter(
            [files.disk].into_iter().chain(files.drives.clone()).map(Path::to_owned),
        );
        let sockets = std::mem::take(&mut self.disks);
        blocking(move || {
            sockets.iter().zip(paths).try_for_each(|(socket, path)| show(socket, &path))
        })
        .await
    }

    pub async fn boot(mut self, files: &Files<'_>, agent: &[u8]) -> Result<Sentry, StartError> {
        let init = self.process.jail.root.join(INIT);
        let written = fs::write(&init, agent)
            .and_then(|()| fs::set_permissions(init, PermissionsExt::from_mode(0o755)));
        written.and(self.show_disks(files).await).map_err(StartError::Files)?;
        let call = control::call(
            &self.process.jail.dir,
            "containerManager.StartRoot",
            json!(CONTAINER),
            &[],
        );
        self.process.explain(within(CALL_LIMIT, "start", call).await).await?;
        self.born(files.changes.to_owned(), Slots::default())
    }

    fn born(self, changes: PathBuf, slots: Slots) -> Result<Sentry, StartError> {
        self.process
            .record(self.platform, None, Some(changes.clone()))
            .map_err(StartError::Jail)?;
        Sentry::new(self.process, changes, slots).map_err(StartError::Jail)
    }
}

/// The descriptors that a new kernel gets before and after its console's, and our ends of them.
struct Given {
    first: Vec<OwnedFd>,
    last: Vec<OwnedFd>,
    disks: Vec<UnixStream>,
    ready: pipe::Receiver,
}

impl Given {
    fn make(
        gvisor: &Gvisor,
        jail: &Jail,
        scratch: &Path,
        disks: usize,
        room: u64,
    ) -> io::Result<Self> {
        fs::set_permissions(&jail.root, PermissionsExt::from_mode(0o755))?;
        symlink(format!("/proc/self/fd/{PROGRAM_FD}"), jail.root.join(PROGRAM))?;
        jail.keep(PASSWORD, &random_bytes::<32>())?;
        let mut container = memory_file()?;
        container.write_all(command::container(disks, room).to_string().as_bytes())?;
        let ((_dir, socket), (ready, says_ready)) =
            (jail::short_path(&jail.dir, control::SOCKET)?, io::pipe()?);
        let first = vec![
            File::open(&gvisor.binary)?.into(),
            container.into(),
            UnixListener::bind(socket)?.into(),
            says_ready.into(),
            tempfile::tempfile_in(scratch)?.into(),
            File::open(jail.dir.join(PASSWORD))?.into(),
        ];
        let (mut last, mut ours) = (Vec::new(), Vec::new());
        for _ in 0..=disks {
            let (client, server) = UnixStream::pair()?;
            last.extend([client.into(), server.try_clone()?.into()]);
            ours.push(server);
        }
        Ok(Self { first, last, disks: ours, ready: pipe::Receiver::from_owned_fd(ready.into())? })
    }
}

/// Answers the one request that the kernel will make of a file server, which is for a descriptor of
/// the directory. It opens all else from that, and on a mount of its own `..` leads nowhere.
fn show(socket: &UnixStream, directory: &Path) -> io::Result<()> {
    const REPLY_BYTES: u16 = 256;
    const MOUNT: u16 = 1;
    const FIRST_HANDLE: u8 = 1;
    let mount = rustix::mount::open_tree(
        CWD,
        directory,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    let top = rustix::fs::openat(&mount, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let head = [REPLY_BYTES, 0, MOUNT, 0].map(u16::to_le_bytes).concat();
    control::send(socket, &head, &[top.as_fd()])?;
    let mut reply = vec![0; REPLY_BYTES.into()];
    reply[0] = FIRST_HANDLE;
    control::send(socket, &reply, &[])
}

#[async_trait]
impl Waiting for Unborn {
    fn process(&self) -> &Process {
        &self.process
    }

    async fn map(&mut self, restore: Restore<'_>) -> Result<(), StartError> {
        let index =
            serde_json::from_slice(restore.devices).map_err(|_| StartError::ForeignState)?;
        let (memory, scratch) = (restore.memory.to_owned(), self.scratch.clone());
        let loaded = blocking(move || checkpoint::load(&index, &File::open(memory)?, &scratch));
        let ((streams, slots), ()) =
            tokio::try_join!(loaded, self.show_disks(restore.files)).map_err(StartError::Files)?;
        self.mapped = Some((restore.files.changes.to_owned(), streams, slots));
        Ok(())
    }

    fn memory_regions(&self) -> Result<Vec<MemoryRegion>, StartError> {
        Ok(Vec::new())
    }

    async fn run(mut self: Box<Self>) -> Started<dyn Vm> {
        let (changes, streams, slots) = self.mapped.take().ok_or(StartError::ForeignState)?;
        let (files, how) = (streams.each_ref().map(File::as_fd), json!({"HavePagesFile": true}));
        let call = control::call(&self.process.jail.dir, "containerManager.Restore", how, &files);
        self.process.explain(within(SAVE_LIMIT, "restore", call).await).await?;
        // Freeing a large file takes a while, which nobody should wait for.
        tokio::task::spawn_blocking(move || drop(streams));
        Ok(Box::new(self.born(changes, slots)?))
    }
}

/// A kernel and its guest.
#[derive(Debug)]
pub(crate) struct Sentry {
    process: Process,
    port: AgentPort,
    changes: PathBuf,
    /// What the last checkpoint has where. A server that takes the guest over begins with nothing.
    slots: Arc<Slots>,
}

impl Sentry {
    fn new(mut process: Process, changes: PathBuf, slots: Slots) -> io::Result<Self> {
        let (jail, open) =
            (&process.jail.dir, PathBuf::from(format!("/proc/{}/fd", process.pid())));
        let password =
            fs::read(jail.join(PASSWORD))?.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        let port = AgentPort { jail: jail.as_path().into(), password };
        let is_memory = |fd: &PathBuf| {
            fs::read_link(fd)
                .is_ok_and(|it| it.to_string_lossy().starts_with("/memfd:runsc-memory"))
        };
        // A restore leaves the empty memory that the kernel began with, for a moment.
        let files = fs::read_dir(&open).into_iter().flatten().flatten().map(|fd| fd.path());
        let memory = files.filter(is_memory).max_by_key(|fd| taken(fd)).unwrap_or_default();
        process.meter.guest_files = Some(Arc::new([memory, open.join(CHANGES_FD.to_string())]));
        Ok(Self { process, port, changes, slots: slots.into() })
    }

    /// Returns the guest, and whether it is stopped.
    pub async fn adopt(
        process: Process,
        changes: PathBuf,
    ) -> Result<(Box<dyn Vm>, bool), AdoptError> {
        // The last server may have been holding its writes.
        process.holder()(false);
        // A kernel that was killed takes a while to go. One that lives refuses a call with no name.
        let call = control::call(&process.jail.dir, "", json!({}), &[]);
        match within(CALL_LIMIT, "adopt", call).await {
            Err(CallError::Refused { .. }) => {}
            other => process.or_ended(other).await?,
        }
        let is_stopped = process.jail.dir.join(STOPPED).exists();
        let sentry = Self::new(process, changes, Slots::default()).map_err(AdoptError::Record)?;
        Ok((Box::new(sentry), is_stopped))
    }

    async fn set_stopped(&self, stopped: bool) -> Result<(), CallError> {
        let (jail, mark) = (&self.process.jail.dir, self.process.jail.dir.join(STOPPED));
        if mark.exists() == stopped {
            return Ok(());
        }
        let method = if stopped { "containerManager.Pause" } else { "containerManager.Resume" };
        within(CALL_LIMIT, method, async {
            let connection = Connection::open(jail).await?;
            if stopped { fs::write(mark, "") } else { fs::remove_file(mark) }?;
            connection.call(method, json!({}), &[]).await
        })
        .await
    }

    async fn checkpoint(
        &self,
        [state, layout]: &[File; 2],
        pages: impl AsFd,
    ) -> Result<(), CallError> {
        let how =
            json!({"metadata": {"compression": "none"}, "have_pages_file": true, "Resume": true});
        let files = [state.as_fd(), layout.as_fd(), pages.as_fd()];
        let call =
            control::call(&self.process.jail.dir, "containerManager.Checkpoint", how, &files);
        within(SAVE_LIMIT, "checkpoint", call).await
    }
}

#[async_trait]
impl Vm for Sentry {
    fn process(&self) -> &Process {
        &self.process
    }

    fn agent_port(&self) -> Option<AgentPort> {
        Some(self.port.clone())
    }

    async fn stop(&mut self) -> Result<(), CallError> {
        self.set_stopped(true).await
    }

    async fn proceed(&mut self) -> Result<(), CallError> {
        self.set_stopped(false).await
    }

    async fn save(&mut self, _: bool) -> Result<Saved, SaveError> {
        let open = || Ok((Arc::new([memory_file()?, memory_file()?]), checkpoint::pipe()?));
        let (small, (pages, writer)) = open().map_err(SaveError::Devices)?;
        let (changes, earlier, written) =
            (self.changes.clone(), Arc::clone(&self.slots), Arc::clone(&small));
        let stored = blocking(move || {
            checkpoint::store(
                pages,
                || checkpoint::read_small(&written),
                &File::options().write(true).open(changes)?,
                &earlier,
            )
        });
        // The pipe ends only once this has dropped `writer`, by when the other two files are whole.
        let (saved, stored) = tokio::join!(self.checkpoint(&small, writer), stored);
        // A failure to store breaks the pipe, and so is the cause of the checkpoint's.
        let (index, slots) = stored.map_err(SaveError::Store)?;
        saved?;
        self.slots = slots.into();
        Ok(Saved { devices: json!(index).to_string().into(), pages: Pages::Written })
    }

    async fn save_stock(&mut self) -> Result<(), SaveError> {
        let open = || Ok(([memory_file()?, memory_file()?], memory_file()?));
        let (small, pages) = open().map_err(SaveError::Devices)?;
        Ok(self.checkpoint(&small, pages).await?)
    }
}
