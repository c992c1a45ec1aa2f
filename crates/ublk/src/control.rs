//! The commands that make and remove devices.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use io_uring::{IoUring, opcode, squeue, types};

use crate::UblkError;
use crate::abi::{self, Description, Parameters};

pub(crate) const PATH: &str = "/dev/ublk-control";

/// The control device. It runs one command at a time, and some take long, so each job opens one.
pub(crate) struct Control {
    file: File,
    ring: IoUring<squeue::Entry128>,
}

pub(crate) fn open(path: &Path) -> Result<File, UblkError> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map_err(|source| UblkError::Open { path: path.to_owned(), source })
}

fn refused(action: &'static str) -> impl FnOnce(io::Error) -> UblkError {
    move |source| UblkError::Refused { action, source }
}

impl Control {
    pub(crate) fn open() -> Result<Self, UblkError> {
        let file = open(Path::new(PATH))?;
        Ok(Self { file, ring: IoUring::builder().build(1).map_err(UblkError::Ring)? })
    }

    /// Returns the description with the device's number, and the flags that the driver knows.
    pub(crate) fn add(&mut self, wanted: Description) -> Result<Description, UblkError> {
        let mut description = Description { number: abi::ANY_DEVICE, ..wanted };
        // SAFETY: this command takes a `Description`, of which any bytes are valid.
        unsafe { self.exchange(abi::ADD, abi::ANY_DEVICE, &mut description) }
            .map_err(refused("add a device"))?;
        Ok(description)
    }

    pub(crate) fn describe(&mut self, device: u32) -> Result<Description, UblkError> {
        let mut description = Description::default();
        // SAFETY: as in `add`.
        unsafe { self.exchange(abi::DESCRIBE, device, &mut description) }
            .map_err(refused("describe a device"))?;
        Ok(description)
    }

    pub(crate) fn set(&mut self, device: u32, mut parameters: Parameters) -> Result<(), UblkError> {
        // SAFETY: this command only reads `Parameters`.
        unsafe { self.exchange(abi::SET_PARAMETERS, device, &mut parameters) }
            .map_err(refused("set a device's size"))
    }

    /// Waits for the queue, and makes the block device.
    pub(crate) fn start(&mut self, device: u32) -> Result<(), UblkError> {
        self.tell(abi::START, device, std::process::id().into()).map_err(refused("start a device"))
    }

    /// Removes the block device, once the queue has answered what is in flight.
    pub(crate) fn stop(&mut self, device: u32) -> Result<(), UblkError> {
        self.tell(abi::STOP, device, 0).map_err(refused("stop a device"))
    }

    pub(crate) fn delete(&mut self, device: u32) -> Result<(), UblkError> {
        // Older drivers know only the command that waits, and say so by one of two numbers.
        let is_unknown = |error: &io::Error| matches!(error.raw_os_error(), Some(95 | 524));
        match self.tell(abi::DELETE_AT_ONCE, device, 0) {
            Err(error) if is_unknown(&error) => self.tell(abi::DELETE, device, 0),
            deleted => deleted,
        }
        .map_err(refused("delete a device"))
    }

    fn tell(&mut self, command: u32, device: u32, value: u64) -> io::Result<()> {
        // SAFETY: the driver is given no address.
        unsafe { self.run(command, abi::control_command(device, 0, 0, value)) }
    }

    /// # Safety
    /// Whatever `command` writes to its buffer must be a valid `T`.
    unsafe fn exchange<T>(&mut self, command: u32, device: u32, buffer: &mut T) -> io::Result<()> {
        let length = u16::try_from(size_of::<T>()).expect("the driver's structures are small");
        let address = std::ptr::from_mut(buffer).expose_provenance() as u64;
        // SAFETY: the buffer is borrowed for the whole call.
        unsafe { self.run(command, abi::control_command(device, address, length, 0)) }
    }

    /// # Safety
    /// The driver may use the buffer that `argument` names until this returns.
    unsafe fn run(&mut self, command: u32, argument: [u8; 80]) -> io::Result<()> {
        let file = types::Fd(self.file.as_raw_fd());
        let entry = opcode::UringCmd80::new(file, command).cmd(argument).build();
        // SAFETY: once the kernel has taken the entry, only its completion ends this call.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;
        loop {
            let waited = self.ring.submit_and_wait(1);
            match self.ring.completion().next().map(|done| done.result()) {
                Some(0..) => return Ok(()),
                Some(negated) => return Err(io::Error::from_raw_os_error(-negated)),
                None => {}
            }
            if let Err(error) = waited
                && error.kind() != io::ErrorKind::Interrupted
                && !self.ring.submission().is_empty()
            {
                // The ring is full from now on, so the entry can never be submitted late.
                return Err(error);
            }
        }
    }
}
