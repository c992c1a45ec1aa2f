//! The calls of libext2fs that change files. The library comes with e2fsprogs, and is loaded when it
//! is needed, so that building aenv needs no headers and the client needs no library.
#![expect(unsafe_code, reason = "the library is written in C")]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint, c_void};
use std::io;
use std::ptr::null_mut;

use libloading::Library;
use rustix::fs::{FileType, Timespec};
use rustix::time::{ClockId, clock_gettime};

pub(super) type Ino = u32;
pub(super) const ROOT: Ino = 2;
type Handle = *mut c_void;

const READ_WRITE_WITH_64_BITS: c_int = 0x2_0001;
const FOR_WRITING: c_int = 1;
const DIRECTORY_IS_FULL: c_long = 2_133_571_366;
const NO_BLOCK_OR_INODE: [c_long; 2] = [2_133_571_400, 2_133_571_401];
const HAS_EXTENTS: u32 = 0x40;

/// Calls a function of the library, with the C types that its header gives its arguments.
macro_rules! call {
    ($ext4:expr, $name:ident($($value:expr => $kind:ty),*) -> $returns:ty) => {{
        // SAFETY: the types are those of `ext2fs.h`, which are fixed for `libext2fs.so.2`.
        let function = unsafe {
            $ext4.library.get::<unsafe extern "C" fn($($kind),*) -> $returns>(stringify!($name).as_bytes())
        };
        let function = function.map_err(io::Error::other)?;
        // SAFETY: each pointer is to a live value that is as large as the function takes it to be.
        let returned = unsafe { function($($value),*) };
        returned
    }};
    ($ext4:expr, $name:ident($($value:expr => $kind:ty),*)) => {
        $ext4.check(call!($ext4, $name($($value => $kind),*) -> c_long))?
    };
}

/// `struct ext2_inode_large`, as far as it is used.
#[repr(C)]
#[derive(Default)]
struct Inode {
    mode: u16,
    uid: u16,
    size: u32,
    /// The seconds of the last access, change and modification.
    times: [u32; 3],
    deleted: u32,
    gid: u16,
    links: u16,
    _sectors_flags_and_version: [u32; 3],
    map: [u32; 15],
    _rest: [u32; 5],
    uid_high: u16,
    gid_high: u16,
    _checksums_and_length: [u32; 2],
    /// The nanoseconds and the epoch of the last change, modification and access.
    fine_times: [u32; 3],
    _birth_and_project: [u32; 4],
}

const INODE_BYTES: c_int = 160;
const _: () = assert!(size_of::<Inode>() == 160);

/// `struct ext2_dir_entry`, up to its name.
#[repr(C)]
struct DirectoryEntry {
    inode: Ino,
    _record_length: u16,
    name_length: u8,
    _kind: u8,
}

/// A filesystem that is open for writing. Its changes are whole only after [`Self::close`].
pub(super) struct Ext4 {
    library: Library,
    fs: Handle,
    has_extents: bool,
}

pub(super) struct OpenFile<'a>(&'a Ext4, Handle);

impl Ext4 {
    pub fn open(path: &CStr) -> io::Result<Self> {
        // SAFETY: loading this library runs nothing that could harm the process.
        let library = unsafe { Library::new("libext2fs.so.2") }.map_err(io::Error::other)?;
        // SAFETY: the symbol is a variable that holds a pointer.
        let manager = unsafe { library.get::<*const Handle>(b"unix_io_manager").map(|it| **it) };
        let (manager, mut fs) = (manager.map_err(io::Error::other)?, null_mut());
        let mut this = Self { library, fs, has_extents: false };
        call!(this, initialize_ext2_error_table() -> ());
        call!(this, ext2fs_open(path.as_ptr() => *const c_char, READ_WRITE_WITH_64_BITS => c_int, 0 => c_int,
            0 => c_uint, manager => Handle, &raw mut fs => *mut Handle));
        call!(this, ext2fs_read_bitmaps(fs => Handle));
        // SAFETY: the fifth word of the structure points to the superblock, whose 25th field of 32
        // bits holds the incompatible features.
        let features = unsafe { *(*fs.cast::<*const u32>().add(4)).add(24) };
        (this.fs, this.has_extents) = (fs, features & HAS_EXTENTS != 0);
        Ok(this)
    }

    pub fn close(self) -> io::Result<()> {
        let mut fs = self.fs;
        call!(self, ext2fs_close_free(&raw mut fs => *mut Handle));
        Ok(())
    }

    fn check(&self, code: c_long) -> io::Result<()> {
        if code == 0 {
            return Ok(());
        }
        if NO_BLOCK_OR_INODE.contains(&code) {
            return Err(io::Error::other("the sandbox's disk is full"));
        }
        let message = call!(self, error_message(code => c_long) -> *const c_char);
        // SAFETY: it always returns a string.
        Err(io::Error::other(unsafe { CStr::from_ptr(message) }.to_string_lossy()))
    }

    fn read(&self, ino: Ino) -> io::Result<Inode> {
        let mut inode = Inode::default();
        call!(self, ext2fs_read_inode_full(self.fs => Handle, ino => Ino, &raw mut inode => *mut Inode, INODE_BYTES => c_int));
        Ok(inode)
    }

    fn edit(&self, ino: Ino, change: impl FnOnce(&mut Inode)) -> io::Result<()> {
        let mut inode = self.read(ino)?;
        change(&mut inode);
        call!(self, ext2fs_write_inode_full(self.fs => Handle, ino => Ino, &raw mut inode => *mut Inode, INODE_BYTES => c_int));
        Ok(())
    }

    fn kind(&self, ino: Ino) -> io::Result<FileType> {
        Ok(FileType::from_raw_mode(self.read(ino)?.mode.into()))
    }

    pub fn is_directory(&self, ino: Ino) -> io::Result<bool> {
        Ok(self.kind(ino)?.is_dir())
    }

    /// The names in a directory, without `.` and `..`.
    pub fn list(&self, directory: Ino) -> io::Result<HashMap<Vec<u8>, Ino>> {
        type Names = HashMap<Vec<u8>, Ino>;
        type Visit =
            unsafe extern "C" fn(*const DirectoryEntry, c_int, c_int, Handle, *mut Names) -> c_int;
        unsafe extern "C" fn visit(
            entry: *const DirectoryEntry,
            _: c_int,
            _: c_int,
            _: Handle,
            names: *mut Names,
        ) -> c_int {
            // SAFETY: the library has checked that the name follows within the entry's block, and
            // passes on the pointer that it was given.
            unsafe {
                let name =
                    std::slice::from_raw_parts(entry.add(1).cast(), (*entry).name_length.into());
                (*names).insert(name.to_vec(), (*entry).inode);
            }
            0
        }
        let mut names = Names::new();
        call!(self, ext2fs_dir_iterate(self.fs => Handle, directory => Ino, 0 => c_int, null_mut() => Handle,
            visit => Visit, &raw mut names => *mut Names));
        names.retain(|name, _| !matches!(&name[..], b"." | b".."));
        Ok(names)
    }

    /// Chooses a free inode near `parent`. What the `make_` functions return has no name yet.
    fn choose(&self, parent: Ino) -> io::Result<Ino> {
        let mut ino = 0;
        call!(self, ext2fs_new_inode(self.fs => Handle, parent => Ino, 0 => c_int, null_mut() => Handle, &raw mut ino => *mut Ino));
        Ok(ino)
    }

    fn make(
        &self,
        parent: Ino,
        kind: FileType,
        fill: impl FnOnce(Ino, &mut Inode) -> io::Result<()>,
    ) -> io::Result<Ino> {
        let (ino, mode) =
            (self.choose(parent)?, u16::try_from(kind.as_raw_mode()).map_err(io::Error::other)?);
        let mut inode = Inode { mode, links: 1, ..Inode::default() };
        fill(ino, &mut inode)?;
        call!(self, ext2fs_write_new_inode(self.fs => Handle, ino => Ino, &raw mut inode => *mut Inode));
        call!(self, ext2fs_inode_alloc_stats2(self.fs => Handle, ino => Ino, 1 => c_int, 0 => c_int) -> ());
        Ok(ino)
    }

    /// Makes a file that is one hole.
    pub fn make_file(&self, parent: Ino, size: u64) -> io::Result<Ino> {
        self.make(parent, FileType::RegularFile, |ino, inode| {
            call!(self, ext2fs_inode_size_set(self.fs => Handle, inode => *mut Inode, size => u64));
            if self.has_extents {
                // Opening the extents of an empty inode gives it an empty tree of them.
                let mut extents = null_mut();
                call!(self, ext2fs_extent_open2(self.fs => Handle, ino => Ino, inode => *mut Inode, &raw mut extents => *mut Handle));
                call!(self, ext2fs_extent_free(extents => Handle) -> ());
            }
            Ok(())
        })
    }

    pub fn make_node(
        &self,
        parent: Ino,
        kind: FileType,
        major: u32,
        minor: u32,
    ) -> io::Result<Ino> {
        self.make(parent, kind, |_, inode| {
            inode.map[1] = minor & 0xff | major << 8 | (minor & !0xff) << 12;
            Ok(())
        })
    }

    pub fn make_directory(&self, parent: Ino) -> io::Result<Ino> {
        let ino = self.choose(parent)?;
        call!(self, ext2fs_mkdir(self.fs => Handle, parent => Ino, ino => Ino, null_mut() => Handle));
        Ok(ino)
    }

    pub fn make_symlink(&self, parent: Ino, target: &[u8]) -> io::Result<Ino> {
        let (ino, target) = (self.choose(parent)?, CString::new(target)?);
        call!(self, ext2fs_symlink(self.fs => Handle, parent => Ino, ino => Ino, null_mut() => Handle, target.as_ptr() => *const c_char));
        Ok(ino)
    }

    pub fn open_file(&self, ino: Ino) -> io::Result<OpenFile<'_>> {
        let mut file = null_mut();
        call!(self, ext2fs_file_open(self.fs => Handle, ino => Ino, FOR_WRITING => c_int, &raw mut file => *mut Handle));
        Ok(OpenFile(self, file))
    }

    /// Counts a name that a file is about to get besides its first.
    pub fn count_link(&self, ino: Ino) -> io::Result<()> {
        self.edit(ino, |inode| inode.links = inode.links.saturating_add(1))
    }

    pub fn link(&self, parent: Ino, name: &[u8], ino: Ino) -> io::Result<()> {
        use FileType::{
            BlockDevice, CharacterDevice, Directory, Fifo, RegularFile, Socket, Symlink,
        };
        let kinds = [RegularFile, Directory, CharacterDevice, BlockDevice, Fifo, Socket, Symlink];
        let (name, own) = (CString::new(name)?, self.kind(ino)?);
        let kind = kinds.into_iter().zip(1..).find(|(kind, _)| *kind == own).map_or(0, |it| it.1);
        loop {
            match call!(self, ext2fs_link(self.fs => Handle, parent => Ino, name.as_ptr() => *const c_char,
                ino => Ino, kind => c_int) -> c_long)
            {
                DIRECTORY_IS_FULL => {
                    call!(self, ext2fs_expand_dir(self.fs => Handle, parent => Ino))
                }
                code => return self.check(code),
            }
        }
    }

    /// Removes a name, and all that only it leads to.
    pub fn remove(&self, parent: Ino, name: &[u8], ino: Ino) -> io::Result<()> {
        let name = CString::new(name)?;
        call!(self, ext2fs_unlink(self.fs => Handle, parent => Ino, name.as_ptr() => *const c_char, ino => Ino, 0 => c_int));
        if self.is_directory(ino)? {
            // A directory with very many others in it has a count of 1.
            self.edit(parent, |inode| inode.links -= u16::from(inode.links > 2))?;
        }
        let mut orphans = vec![ino];
        while let Some(ino) = orphans.pop() {
            let is_directory = self.is_directory(ino)?;
            match self.read(ino)?.links {
                0 => return Err(io::Error::other("the disk's filesystem is damaged")),
                2.. if !is_directory => self.edit(ino, |inode| inode.links -= 1)?,
                _ => {
                    orphans.extend(
                        is_directory
                            .then(|| self.list(ino))
                            .transpose()?
                            .unwrap_or_default()
                            .into_values(),
                    );
                    self.free(ino, is_directory)?;
                }
            }
        }
        Ok(())
    }

    fn free(&self, ino: Ino, is_directory: bool) -> io::Result<()> {
        let mut inode = self.read(ino)?;
        if call!(self, ext2fs_inode_has_valid_blocks2(self.fs => Handle, &raw mut inode => *mut Inode) -> c_int)
            != 0
        {
            call!(self, ext2fs_punch(self.fs => Handle, ino => Ino, null_mut() => Handle, null_mut() => Handle, 0 => u64, u64::MAX => u64));
        }
        call!(self, ext2fs_free_ext_attr(self.fs => Handle, ino => Ino, null_mut() => Handle));
        call!(self, ext2fs_inode_alloc_stats2(self.fs => Handle, ino => Ino, -1 => c_int, is_directory.into() => c_int) -> ());
        let deleted = encode(clock_gettime(ClockId::Realtime)).0;
        self.edit(ino, |inode| (inode.links, inode.deleted) = (0, deleted))
    }

    pub fn set_xattr(&self, ino: Ino, name: &[u8], value: &[u8]) -> io::Result<()> {
        let (name, mut xattrs) = (CString::new(name)?, null_mut());
        call!(self, ext2fs_xattrs_open(self.fs => Handle, ino => Ino, &raw mut xattrs => *mut Handle));
        call!(self, ext2fs_xattrs_read(xattrs => Handle));
        call!(self, ext2fs_xattr_set(xattrs => Handle, name.as_ptr() => *const c_char, value.as_ptr() => *const u8, value.len() => usize));
        call!(self, ext2fs_xattrs_close(&raw mut xattrs => *mut Handle));
        Ok(())
    }

    pub fn set_attributes(
        &self,
        ino: Ino,
        mode: u32,
        (uid, gid): (u32, u32),
        modified: Timespec,
    ) -> io::Result<()> {
        let halves =
            |value: u32| [value & 0xffff, value >> 16].map(|half| u16::try_from(half).unwrap_or(0));
        let (modified, changed) = (encode(modified), encode(clock_gettime(ClockId::Realtime)));
        self.edit(ino, |inode| {
            inode.mode = inode.mode & 0o170_000 | halves(mode)[0];
            ([inode.uid, inode.uid_high], [inode.gid, inode.gid_high]) = (halves(uid), halves(gid));
            inode.times = [modified.0, changed.0, modified.0];
            inode.fine_times = [changed.1, modified.1, modified.1];
        })
    }
}

/// ext4 keeps the low 32 bits of the seconds, and two more bits of them below the nanoseconds.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "that is the format")]
fn encode(time: Timespec) -> (u32, u32) {
    let epoch = (time.tv_sec.wrapping_sub(i64::from(time.tv_sec as i32)) >> 32) & 3;
    (time.tv_sec as u32, (time.tv_nsec << 2 | epoch) as u32)
}

impl OpenFile<'_> {
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let length = c_uint::try_from(bytes.len()).map_err(io::Error::other)?;
        call!(self.0, ext2fs_file_llseek(self.1 => Handle, offset => u64, 0 => c_int, null_mut() => *mut u64));
        call!(self.0, ext2fs_file_write(self.1 => Handle, bytes.as_ptr() => *const u8, length => c_uint, null_mut() => *mut c_uint));
        Ok(())
    }

    pub fn close(self) -> io::Result<()> {
        call!(self.0, ext2fs_file_close(self.1 => Handle));
        Ok(())
    }
}
