//! A program for guests that counts in memory while it writes to disk, flat out.
//!
//! Each step draws a number from the processor, notes it in memory, and writes it to one block of
//! a file, past the page cache. The processor's generator is no part of a snapshot, so two clones
//! have the same numbers up to the step at which they were captured, and different ones from there.
//!
//! `workload run` does that, and `workload cut-power` is [`cut_power`].
//! Any other arguments are a question to the one that is running.
//! Under the agent's name it is [`impostor`].

mod impostor;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};

const SOCKET: &str = "/dev/shm/workload";
const BLOCKS: usize = 256;
const O_DIRECT: i32 = 0o40000;

#[repr(align(4096))]
struct Block([u8; 4096]);

impl Block {
    fn of(number: u64) -> Self {
        Self(std::array::from_fn(|at| number.to_le_bytes()[at % 8]))
    }
}

struct Counter {
    file: File,
    numbers: Vec<u64>,
}

impl Counter {
    fn step(&mut self) -> io::Result<()> {
        let mut number = 0;
        // SAFETY: every processor that the tests give a guest has this instruction.
        while unsafe { std::arch::x86_64::_rdrand64_step(&mut number) } == 0 {}
        let offset = (self.numbers.len() % BLOCKS * 4096) as u64;
        self.file.write_all_at(&Block::of(number).0, offset)?;
        self.numbers.push(number);
        Ok(())
    }

    fn check(&self) -> io::Result<String> {
        let mut block = Block::of(0);
        for step in self.numbers.len().saturating_sub(BLOCKS)..self.numbers.len() {
            self.file.read_exact_at(&mut block.0, (step % BLOCKS * 4096) as u64)?;
            if block.0 != Block::of(self.numbers[step]).0 {
                return Ok(format!("the disk differs from memory at step {step}"));
            }
        }
        Ok("agree".into())
    }

    fn answer(&mut self, question: &str) -> io::Result<String> {
        match question.split_once(' ').unwrap_or((question, "")) {
            ("count" | "hold" | "go", _) => Ok(self.numbers.len().to_string()),
            ("check", _) => self.check(),
            ("step", _) => self.step().map(|()| self.numbers.len().to_string()),
            ("since", step) => {
                let numbers = &self.numbers[step.parse().map_err(io::Error::other)?..];
                Ok(numbers.iter().map(|number| format!("{number:x} ")).collect())
            }
            _ => Ok(format!("unknown question: {question}")),
        }
    }
}

fn run() -> io::Result<()> {
    let mut options = File::options();
    let file =
        options.create(true).read(true).write(true).custom_flags(O_DIRECT).open("/counted")?;
    let mut counter = Counter { file, numbers: Vec::new() };
    let listener = UnixListener::bind(SOCKET)?;
    listener.set_nonblocking(true)?;
    println!("counting");
    loop {
        let Ok((mut stream, _)) = listener.accept() else {
            counter.step()?;
            continue;
        };
        let question = io::read_to_string(&mut stream)?;
        if let "hold" | "go" = question.as_str() {
            listener.set_nonblocking(question == "go")?;
        }
        stream.write_all(counter.answer(&question)?.as_bytes())?;
    }
}

/// Shuts the root filesystem down, so that nothing more of it reaches the disk.
fn cut_power() -> io::Result<()> {
    const EXT4_IOC_SHUTDOWN: std::ffi::c_ulong = 0x8004_587d;
    const WITHOUT_FLUSHING: u32 = 2;
    unsafe extern "C" {
        fn ioctl(descriptor: i32, request: std::ffi::c_ulong, ...) -> i32;
    }
    let root = File::open("/")?;
    // SAFETY: the request reads one `u32`.
    match unsafe { ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN, &WITHOUT_FLUSHING) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn main() -> io::Result<()> {
    if std::env::args().next().is_some_and(|name| name == "aenv-agent") {
        return impostor::run();
    }
    let question = std::env::args().skip(1).collect::<Vec<_>>().join(" ");
    match question.as_str() {
        "run" => return run(),
        "cut-power" => return cut_power(),
        _ => {}
    }
    let mut stream = UnixStream::connect(SOCKET)?;
    stream.write_all(question.as_bytes())?;
    stream.shutdown(std::net::Shutdown::Write)?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer)?;
    io::stdout().write_all(&answer)
}
