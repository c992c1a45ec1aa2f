//! Kernels in miniature: object files with a kernel's banner and a module's sections.

use std::fs;
use std::path::{Path, PathBuf};

use aenv_setup::{Kernel, KernelSource};
use tempfile::TempDir;

use crate::{assert_says, sh};

const RELEASE: &str = "6.12.0-test";

/// Has `vmlinux`, and `modules`, in which `virtio_net` needs `net-failover` needs `failover`.
fn sources() -> TempDir {
    let script = r#"cd "$1"; release=$2; mkdir -p modules/kernel
        echo "char a[] = \"Linux version %s\", b[] = \"Linux version $release (me)\";" |
            cc -c -x c -o vmlinux -
        module() {
            printf '%s\n' "char v[] __attribute__((section(\".modinfo\"))) = \"vermagic=$release \";
                char s[] __attribute__((section(\"__ksymtab_strings\"))) = \"$2\";
                extern int $3; int *p = &$3;" | cc -c -x c -o "modules/kernel/$1.ko" -
        }
        module failover base printk; module net-failover middle base; module virtio_net top middle
        module virtio_blk disk printk; module unrelated other printk
        xz modules/kernel/*failover.ko; zstd -q --rm modules/kernel/virtio_blk.ko
        printf 'kernel/%s.ko\n' virtio_mmio inet_diag tcp_diag >modules/modules.builtin
        ln -s / modules/build; chmod -R go= ."#;
    let dir = tempfile::tempdir().unwrap();
    sh(script, &[&dir.path(), &RELEASE]);
    dir
}

fn install(sources: &Path, image: &str) -> Result<Kernel, aenv_setup::kernel::InstallError> {
    let source =
        KernelSource::Files { image: sources.join(image), modules: Some(sources.join("modules")) };
    Kernel::install(&sources.join("installed"), &source, &|_| {})
}

/// A bzImage with one setup sector, whose payload ends with its plain size.
fn bz_image(sources: &Path, compressor: &str) -> PathBuf {
    sh(r#"cd "$1"; $2 <vmlinux >payload; printf size >>payload"#, &[&sources, &compressor]);
    let payload = fs::read(sources.join("payload")).unwrap();
    let mut image = vec![0; 1024 + 7];
    image[0x1f1] = 1;
    image[0x202..0x206].copy_from_slice(b"HdrS");
    image[0x248] = 7;
    image[0x24c..0x250].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
    fs::write(sources.join("bzImage"), [image, payload].concat()).unwrap();
    sources.join("bzImage")
}

/// Each entry's name, mode and contents.
fn read_cpio(path: &Path) -> Vec<(String, usize, Vec<u8>)> {
    let (bytes, mut at, mut entries) = (fs::read(path).unwrap(), 0, Vec::new());
    assert!(bytes.len().is_multiple_of(4096), "QEMU needs whole pages");
    while bytes[at..].iter().any(|&byte| byte != 0) {
        assert_eq!(&bytes[at..at + 6], b"070701");
        let field = |n: usize| {
            usize::from_str_radix(str::from_utf8(&bytes[at + 6 + n * 8..][..8]).unwrap(), 16)
                .unwrap()
        };
        let name = String::from_utf8(bytes[at + 110..][..field(11) - 1].to_vec()).unwrap();
        let data = (at + 110 + field(11)).next_multiple_of(4);
        entries.push((name, field(1), bytes[data..][..field(6)].to_vec()));
        at = (data + field(6)).next_multiple_of(4);
    }
    entries
}

#[test]
fn the_elf_file_comes_out_of_every_compression() {
    let sources = sources();
    for compressor in ["zstd -19", "gzip", "xz --check=crc32 --x86 --lzma2"] {
        bz_image(sources.path(), compressor);
        let kernel = install(sources.path(), "bzImage").unwrap();
        assert_eq!(kernel.release, RELEASE);
        sh(r#"cmp "$1" "$2/vmlinux""#, &[&kernel.image, &sources.path()]);
    }
}

#[test]
fn the_initramfs_has_this_agent_and_the_boot_modules_in_load_order() {
    let sources = sources();
    let kernel = install(sources.path(), "vmlinux").unwrap();
    let (old, path) = (kernel.initramfs(b"old").unwrap(), kernel.initramfs(b"agent").unwrap());
    assert!(!old.exists());

    let entries = read_cpio(&path);
    let names: Vec<_> = entries.iter().map(|entry| entry.0.replace("boot-modules/", "")).collect();
    assert_eq!(
        names.join(" "),
        "dev dev/console init boot-modules \
         00-virtio_blk.ko 01-failover.ko 02-net_failover.ko 03-virtio_net.ko TRAILER!!!"
    );
    assert_eq!((entries[1].1, entries[2].1, &entries[2].2[..]), (0o20600, 0o100755, &b"agent"[..]));
    assert!(entries[4..8].iter().all(|entry| entry.2.starts_with(b"\x7fELF")));

    let inode = || sh(r#"stat -c %i "$1""#, &[&path]);
    let before = inode();
    assert_eq!((kernel.initramfs(b"agent").unwrap(), inode()), (path.clone(), before));
}

#[test]
fn the_modules_drive_is_a_sound_indexed_ext4_and_everything_is_readable() {
    let sources = sources();
    let kernel = install(sources.path(), "vmlinux").unwrap();
    assert_eq!(kernel.modules_image.metadata().unwrap().len() % 4096, 0);
    let script = r#"e2fsck -fn "$1"; dumpe2fs -h "$1"
        for request in 'cat /modules.dep' 'ls -p /'; do debugfs -R "$request" "$1"; done"#;
    let said = sh(script, &[&kernel.modules_image]);
    assert!(said.contains("kernel/net-failover.ko.xz: kernel/failover.ko.xz"), "{said}");
    assert!(said.contains("/040755/0/0/kernel/") && !said.contains("/build/"), "{said}");
    assert!(!said.contains("has_journal"));
    assert_eq!(sh(r#"find "$1/installed" ! -perm -o=r"#, &[&sources.path()]), "");
}

#[test]
fn installing_again_changes_nothing_until_the_source_changes() {
    let sources = sources();
    let dir = sources.path().join("installed");
    assert_says(Kernel::load(&dir), "run `aenv setup`");
    let first = install(sources.path(), "vmlinux").unwrap();
    assert_eq!(install(sources.path(), "vmlinux").unwrap(), first);
    assert_eq!(Kernel::load(&dir).unwrap(), first);

    fs::remove_file(sources.path().join("modules/kernel/unrelated.ko")).unwrap();
    let second = install(sources.path(), "vmlinux").unwrap();
    assert!(second.modules_id != first.modules_id && !first.image.exists());

    fs::remove_file(&second.modules_image).unwrap();
    assert_says(Kernel::load(&dir), "run `aenv setup`");
    let bare = KernelSource::Files { image: sources.path().join("vmlinux"), modules: None };
    let third = Kernel::install(&dir, &bare, &|_| {}).unwrap();
    assert_eq!(read_cpio(&third.initramfs(b"").unwrap()).len(), 5);
}

#[test]
fn a_packages_kernel_is_copied_mended_and_upgraded_but_never_replaces_the_operators() {
    let sources = sources();
    let (bundle, dir) = (sources.path().join("installed"), sources.path().join("data"));
    assert_says(Kernel::adopt(&dir, &bundle), "install aenv again");
    let packaged = install(sources.path(), "vmlinux").unwrap();
    let first = Kernel::adopt(&dir, &bundle).unwrap();
    assert!(first.modules_id == packaged.modules_id && first.image.starts_with(&dir));
    assert_eq!(
        read_cpio(&first.initramfs(b"").unwrap()),
        read_cpio(&packaged.initramfs(b"").unwrap())
    );

    fs::remove_file(&first.image).unwrap();
    assert_eq!(Kernel::adopt(&dir, &bundle).unwrap(), Kernel::load(&dir).unwrap());

    fs::remove_file(sources.path().join("modules/kernel/unrelated.ko")).unwrap();
    let upgraded = install(sources.path(), "vmlinux").unwrap();
    assert_eq!(Kernel::load(&dir).unwrap(), first);
    assert_eq!(Kernel::adopt(&dir, &bundle).unwrap().modules_id, upgraded.modules_id);
    assert!(!first.image.exists());

    let own = KernelSource::Files { image: sources.path().join("vmlinux"), modules: None };
    let own = Kernel::install(&dir, &own, &|_| {}).unwrap();
    assert_eq!(Kernel::adopt(&dir, &bundle).unwrap(), own);
}

#[test]
fn a_bad_kernel_is_refused_and_the_installed_one_stays() {
    let sources = sources();
    let (sources, dir) = (sources.path(), sources.path().join("installed"));
    let good = install(sources, "vmlinux").unwrap();
    let script = r#"cd "$1"; echo text >text; head -c 1100 "$2" >cut
        sed s/6.12.0-test/6.13.0-test/ vmlinux >other"#;
    sh(script, &[&sources, &bz_image(sources, "gzip")]);

    assert_says(install(sources, "absent"), "No such file");
    assert_says(install(sources, "text"), "neither a bzImage nor an ELF");
    assert_says(install(sources, "cut"), "cut short");
    assert_says(install(sources, "other"), "not built for the kernel 6.13.0-test");
    fs::remove_file(sources.join("modules/kernel/virtio_net.ko")).unwrap();
    assert_says(install(sources, "vmlinux"), "`virtio_net` neither built in nor as a module");
    assert_eq!(Kernel::load(&dir).unwrap(), good);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
}

#[test]
#[ignore = "downloads the kernel's package through apt"]
fn the_distributions_kernel_is_downloaded_once() {
    let dir = tempfile::tempdir().unwrap();
    let kernel = Kernel::install(dir.path(), &KernelSource::Distribution, &|_| {}).unwrap();
    assert!(kernel.image.metadata().unwrap().len() > 10 << 20);
    let again = Kernel::install(dir.path(), &KernelSource::Distribution, &|step| panic!("{step}"));
    assert_eq!(again.unwrap(), kernel);
}
