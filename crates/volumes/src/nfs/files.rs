//! The NFS procedures on the contents of files.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::io::Errno;

use super::caller::{Caller, EXECUTE, READ, WRITE};
use super::handle::Object;
use super::{Call, MOST_DATA, Result};
use crate::entry::path_of;

const UNSTABLE: u32 = 0;
const FILE_SYNC: u32 = 2;

/// Opens only a regular file: a FIFO would make this thread wait for good.
fn open(object: &Object, write: bool) -> Result<File> {
    if !object.metadata.is_file() {
        return Err(if object.metadata.is_dir() { Errno::ISDIR } else { Errno::INVAL }.into());
    }
    File::options().read(!write).write(write).open(path_of(&object.file))
}

pub fn open_to_write(object: &Object, caller: &Caller) -> Result<File> {
    if !caller.may_use(WRITE, &object.metadata) {
        return Err(Errno::ACCESS.into());
    }
    open(object, true)
}

pub fn read_link(call: &mut Call) -> Result<()> {
    let object = call.object()?;
    let target = rustix::fs::readlinkat(&object.file, c"", Vec::new())?;
    call.reply.after(&object).bytes(target.as_bytes());
    Ok(())
}

pub fn read(call: &mut Call) -> Result<()> {
    let (object, offset) = (call.object()?, call.arguments.u64()?);
    let count = call.arguments.u32()?.min(MOST_DATA);
    // A guest reads a page in order to run it, and to write part of it.
    if !call.caller.may_use(READ | WRITE | EXECUTE, &object.metadata) {
        return Err(Errno::ACCESS.into());
    }
    let (mut file, mut data) = (open(&object, false)?, Vec::with_capacity(count as usize));
    file.seek(SeekFrom::Start(offset))?;
    (&file).take(count.into()).read_to_end(&mut data)?;
    let at_end = offset + data.len() as u64 >= file.metadata()?.len();
    call.reply.after(&object).length(data.len()).bool(at_end).bytes(&data);
    Ok(())
}

pub fn write(call: &mut Call) -> Result<()> {
    let (object, offset) = (call.object()?, call.arguments.u64()?);
    let (count, stable) = (call.arguments.u32()?, call.arguments.u32()? != UNSTABLE);
    let data = call.arguments.bytes()?.get(..count as usize).ok_or(Errno::INVAL)?;
    let file = open_to_write(&object, &call.caller)?;
    call.service.restore.check(&object)?;
    call.service.waiting.check_room(object.volume)?;
    let _acting = call.caller.act()?;
    file.write_all_at(data, offset)?;
    let blocks = file.metadata()?.blocks().saturating_sub(object.metadata.blocks());
    call.service.waiting.added(object.volume, blocks * 512);
    if stable {
        file.sync_all()?;
    }
    call.reply.changed(&object).u32(count).u32(if stable { FILE_SYNC } else { UNSTABLE });
    call.reply.raw(&call.service.write_verifier);
    Ok(())
}

pub fn commit(call: &mut Call) -> Result<()> {
    let object = call.object()?;
    open(&object, false)?.sync_all()?;
    call.reply.changed(&object).raw(&call.service.write_verifier);
    Ok(())
}
