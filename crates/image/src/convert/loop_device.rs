//! A loop device that the kernel detaches when its last user is gone, also after a crash.
#![expect(unsafe_code, reason = "no library at hand wraps the loop driver's ioctls")]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;

const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;
const BLOCK: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

/// `struct loop_config` of linux/loop.h, with names only for the fields in use.
#[repr(C, align(8))]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u8; 52],
    flags: u32,
    after_flags: [u8; 240],
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

pub(super) struct LoopDevice {
    device: File,
    path: PathBuf,
    // After `device`, as fields drop in order.
    _detachment: Detachment,
}

/// Waits for the kernel to let go of the backing file, which udev's probe can put off.
struct Detachment {
    attribute: PathBuf,
    backing: Option<Vec<u8>>,
}

impl Drop for Detachment {
    fn drop(&mut self) {
        wait_until(|| self.backing.is_none() || fs::read(&self.attribute).ok() != self.backing);
    }
}

impl LoopDevice {
    pub fn attach(backing: &Path) -> io::Result<Self> {
        let (backing, control) = (open(backing)?, open(Path::new("/dev/loop-control"))?);
        let config = LoopConfig {
            fd: backing.as_raw_fd().cast_unsigned(),
            block_size: 4096,
            before_flags: [0; _],
            flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO,
            after_flags: [0; _],
        };
        let deadline = Instant::now() + TIMEOUT;
        loop {
            // SAFETY: this request takes no argument.
            let number = check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let attached = make_node(&path, number).and_then(|()| open(&path)).and_then(|device| {
                // SAFETY: `config` has the layout that the request reads, and outlives the call.
                check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) })
                    .map(|_| device)
            });
            match attached {
                Ok(device) => {
                    let attribute = format!("/sys/block/loop{number}/loop/backing_file").into();
                    let backing = fs::read(&attribute).ok();
                    let _detachment = Detachment { attribute, backing };
                    return Ok(Self { device, path, _detachment });
                }
                // Someone else took it first, or has not quite let go of it.
                Err(error)
                    if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
                {
                    thread::sleep(Duration::from_millis(1));
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Waits until nothing has it mounted, and reports any write that failed since `attach`.
    pub fn settle(&self) -> io::Result<()> {
        let exclusive = || File::options().read(true).custom_flags(libc::O_EXCL).open(&self.path);
        if !wait_until(|| exclusive().is_ok()) {
            return Err(io::Error::other("the filesystem stays mounted"));
        }
        self.device.sync_all()
    }

    /// Reads the first block from the backing file, bypassing the page cache.
    pub fn first_block(&self) -> io::Result<[u8; BLOCK]> {
        #[repr(align(4096))]
        struct Aligned([u8; BLOCK]);

        let mut block = Aligned([0; BLOCK]);
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(&self.path)?;
        direct.read_exact_at(&mut block.0, 0)?;
        Ok(block.0)
    }
}

fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(path);
    file.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// A container's `/dev` has only the devices that there were when it started.
fn make_node(path: &Path, number: libc::c_int) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let numbers = fs::read_to_string(format!("/sys/block/loop{number}/dev"))?;
    let parse =
        |(major, minor): (&str, &str)| Some(makedev(major.parse().ok()?, minor.parse().ok()?));
    let device =
        numbers.trim().split_once(':').and_then(parse).ok_or(io::ErrorKind::InvalidData)?;
    match mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, device) {
        Err(Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn wait_until(condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}
