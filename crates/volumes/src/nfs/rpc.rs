//! ONC RPC over TCP (RFC 5531): from a record to the procedure that answers it.

use std::io::{self, Read, Write};

use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::caller::{AUTH_UNIX, Caller};
use super::handle::Object;
use super::replies;
use super::xdr::{GARBAGE, Reader, Writer};
use super::{Call, MOST_DATA, Result, Service, attributes, directories, files};

pub const NFS: u32 = 100_003;
pub const MOUNT: u32 = 100_005;
const VERSION: u32 = 3;
const LAST_FRAGMENT: u32 = 1 << 31;
const MOST_RECORD_BYTES: usize = MOST_DATA as usize + 4096;

const SUCCESS: u32 = 0;
const PROGRAM_UNAVAILABLE: u32 = 1;
const PROGRAM_MISMATCH: u32 = 2;
const PROCEDURE_UNAVAILABLE: u32 = 3;
const GARBAGE_ARGUMENTS: u32 = 4;

#[derive(Clone, Copy)]
enum Repeat {
    Harmless,
    Remembered,
}

/// A procedure, how many optional attributes its failure has, and what a repeated call does.
type Procedure = (fn(&mut Call) -> Result<()>, usize, Repeat);

/// The NFS procedures in the order of their numbers, from 1.
const PROCEDURES: [Procedure; 21] = [
    (attributes::get, 0, Repeat::Harmless),
    (attributes::set, 2, Repeat::Remembered),
    (directories::look_up, 1, Repeat::Harmless),
    (attributes::access, 1, Repeat::Harmless),
    (files::read_link, 1, Repeat::Harmless),
    (files::read, 1, Repeat::Harmless),
    (files::write, 2, Repeat::Harmless),
    (directories::create, 2, Repeat::Remembered),
    (directories::make_dir, 2, Repeat::Remembered),
    (directories::symlink, 2, Repeat::Remembered),
    (directories::make_node, 2, Repeat::Remembered),
    (|call| directories::remove(call, AtFlags::empty()), 2, Repeat::Remembered),
    (|call| directories::remove(call, AtFlags::REMOVEDIR), 2, Repeat::Remembered),
    (directories::rename, 4, Repeat::Remembered),
    (directories::link, 3, Repeat::Remembered),
    (|call| directories::list(call, false), 1, Repeat::Harmless),
    (|call| directories::list(call, true), 1, Repeat::Harmless),
    (attributes::space, 1, Repeat::Harmless),
    (attributes::abilities, 1, Repeat::Harmless),
    (attributes::name_limits, 1, Repeat::Harmless),
    (files::commit, 2, Repeat::Harmless),
];

/// Answers calls until the stream ends or stops making sense.
pub fn converse(mut stream: impl Read + Write, service: &Service) -> Result<()> {
    let (mut record, mut reply) = (Vec::new(), Writer::default());
    loop {
        receive(&mut stream, &mut record)?;
        reply.0.clear();
        answer(service, &record, reply.u32(0))?;
        let length = u32::try_from(reply.0.len() - 4).map_err(io::Error::other)?;
        reply.0[..4].copy_from_slice(&(LAST_FRAGMENT | length).to_be_bytes());
        stream.write_all(&reply.0)?;
    }
}

pub fn receive(stream: &mut impl Read, record: &mut Vec<u8>) -> Result<()> {
    record.clear();
    loop {
        let mut mark = [0; 4];
        stream.read_exact(&mut mark)?;
        let (mark, start) = (u32::from_be_bytes(mark), record.len());
        let end = start + (mark & !LAST_FRAGMENT) as usize;
        if end > MOST_RECORD_BYTES {
            return Err(Errno::MSGSIZE.into());
        }
        record.resize(end, 0);
        stream.read_exact(&mut record[start..])?;
        if mark & LAST_FRAGMENT != 0 {
            return Ok(());
        }
    }
}

pub fn answer(service: &Service, record: &[u8], reply: &mut Writer) -> Result<()> {
    let mut message = Reader(record);
    let xid = message.u32()?;
    let is_call_of_version_2 = (message.u32()?, message.u32()?) == (0, 2);
    if !is_call_of_version_2 {
        return Err(GARBAGE.into());
    }
    let (program, version, number) = (message.u32()?, message.u32()?, message.u32()?);
    let caller = Caller::read(&mut message)?;
    let _verifier = (message.u32()?, message.bytes()?);
    // A reply, accepted, with an empty verifier.
    reply.u32(xid).u32(1).u32(0).u32(0).bytes(&[]);

    let mut call = Call { service, caller, arguments: message, reply };
    match (program, version, number as usize) {
        // The second is UMNT, and no list of mounts is kept.
        (NFS | MOUNT, VERSION, 0) | (MOUNT, VERSION, 3) => _ = call.reply.u32(SUCCESS),
        (MOUNT, VERSION, 1) => run(&mut call, mount, 0),
        (NFS, VERSION, at) if at <= PROCEDURES.len() => {
            // Held for every call, so that one from a broken connection cannot overtake a later one.
            let mut replies = service.replies.lock();
            if let Some(time) = replies.take_over()? {
                service.restore.was_served_until(time);
            }
            match PROCEDURES[at - 1] {
                (procedure, absent, Repeat::Harmless) => run(&mut call, procedure, absent),
                (procedure, absent, Repeat::Remembered) => {
                    let key = replies::key(xid, number, call.arguments.0);
                    if let Some(earlier) = replies.find(&key) {
                        call.reply.raw(earlier);
                    } else {
                        let start = call.reply.0.len();
                        run(&mut call, procedure, absent);
                        replies.keep(&key, &call.reply.0[start..]);
                    }
                }
            }
        }
        (NFS | MOUNT, VERSION, _) => _ = call.reply.u32(PROCEDURE_UNAVAILABLE),
        (NFS | MOUNT, ..) => _ = call.reply.u32(PROGRAM_MISMATCH).u32(VERSION).u32(VERSION),
        _ => _ = call.reply.u32(PROGRAM_UNAVAILABLE),
    }
    Ok(())
}

fn run(call: &mut Call, procedure: fn(&mut Call) -> Result<()>, absent: usize) {
    let start = call.reply.0.len();
    call.reply.u32(SUCCESS).u32(0);
    let Err(error) = procedure(call) else { return };
    call.reply.0.truncate(start);
    let errno = Errno::from_io_error(&error).unwrap_or(Errno::IO);
    if let (Errno::NOSPC, Some(volume)) = (errno, call.service.volumes.first()) {
        call.service.waiting.refused(volume);
    }
    match errno {
        GARBAGE => call.reply.u32(GARBAGE_ARGUMENTS),
        errno => call.reply.u32(SUCCESS).u32(status(errno)).raw(&[0; 16][..absent * 4]),
    };
}

fn mount(call: &mut Call) -> Result<()> {
    let wanted = call.arguments.bytes()?.strip_prefix(b"/");
    let mut volumes = call.service.volumes.iter();
    let volume = volumes.find(|v| Some(v.id.as_str().as_bytes()) == wanted).ok_or(Errno::NOENT)?;
    let root = Object::new(volume, volume.root.try_clone()?)?;
    call.reply.bytes(&root.handle()?).length(1).u32(AUTH_UNIX);
    Ok(())
}

fn status(errno: Errno) -> u32 {
    match errno {
        Errno::PERM => 1,
        Errno::NOENT => 2,
        Errno::ACCESS => 13,
        Errno::EXIST => 17,
        Errno::XDEV => 18,
        Errno::NOTDIR => 20,
        Errno::ISDIR => 21,
        Errno::INVAL => 22,
        Errno::FBIG => 27,
        Errno::ROFS => 30,
        Errno::MLINK => 31,
        Errno::NAMETOOLONG => 63,
        Errno::NOTEMPTY => 66,
        Errno::DQUOT => 69,
        Errno::STALE => 70,
        attributes::OUT_OF_DATE => 10002,
        Errno::OPNOTSUPP => 10004,
        directories::TOO_SMALL => 10005,
        // The guest tries again later.
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOSPC => 10008,
        _ => 5,
    }
}
