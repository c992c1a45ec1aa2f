//! Whether KVM can be expected to work. Only a boot proves that it does.

use std::fs;
use std::path::Path;

use rustix::fs::Access;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KvmProblem {
    #[error("this machine's KVM is `kvm_pvm`, which cannot run a stock kernel")]
    Pvm,
    #[error("the CPU offers no hardware virtualisation: it has neither `vmx` nor `svm`")]
    NoExtensions,
    #[error("/dev/kvm does not exist")]
    NoDevice { module: &'static str },
    #[error("this user may not open /dev/kvm")]
    Denied,
}

impl KvmProblem {
    pub fn mend(&self) -> String {
        match self {
            Self::Pvm => "use bare metal, or a VM with nested virtualisation".to_owned(),
            Self::NoExtensions => {
                "turn on VT-x or AMD-V in the firmware, or in a VM, nested virtualisation"
                    .to_owned()
            }
            Self::NoDevice { module } => {
                format!("run `modprobe {module}`; in a container, pass the device in")
            }
            Self::Denied => "run as root".to_owned(),
        }
    }
}

/// Looks for a reason why KVM would not work here. It never opens `/dev/kvm`.
pub fn inspect() -> Result<(), KvmProblem> {
    inspect_under(Path::new("/"))
}

fn inspect_under(root: &Path) -> Result<(), KvmProblem> {
    let read = |path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let loaded = read("proc/modules").lines().any(|line| line.starts_with("kvm_pvm "));
    if loaded || root.join("sys/module/kvm_pvm").exists() {
        return Err(KvmProblem::Pvm);
    }
    let cpus = read("proc/cpuinfo");
    let flags = cpus.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    let module = flags.split_whitespace().find_map(|flag| match flag {
        "vmx" => Some("kvm_intel"),
        "svm" => Some("kvm_amd"),
        _ => None,
    });
    let module = module.ok_or(KvmProblem::NoExtensions)?;
    let device = root.join("dev/kvm");
    if !device.exists() {
        return Err(KvmProblem::NoDevice { module });
    }
    rustix::fs::access(device, Access::READ_OK | Access::WRITE_OK).map_err(|_| KvmProblem::Denied)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inspect_with(files: &[(&str, &str)]) -> Result<(), KvmProblem> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        inspect_under(root.path())
    }

    const AMD: (&str, &str) = ("proc/cpuinfo", "processor : 0\nflags : fpu svm npt\n");
    const DEVICE: (&str, &str) = ("dev/kvm", "");

    #[test]
    fn a_cpu_with_extensions_and_a_device_passes() {
        assert_eq!(inspect_with(&[AMD, DEVICE]), Ok(()));
    }

    #[test]
    fn pvm_is_refused_whether_loaded_or_built_in() {
        for pvm in [("proc/modules", "kvm_pvm 53248 0 - Live"), ("sys/module/kvm_pvm/uevent", "")] {
            assert_eq!(inspect_with(&[AMD, DEVICE, pvm]), Err(KvmProblem::Pvm));
        }
    }

    #[test]
    fn a_device_is_not_believed_without_the_cpus_flag() {
        let cpu = ("proc/cpuinfo", "flags : fpu svm_lock\n");
        assert_eq!(inspect_with(&[cpu, DEVICE]), Err(KvmProblem::NoExtensions));
    }

    #[test]
    fn a_missing_device_names_the_module_for_this_cpu() {
        assert!(inspect_with(&[AMD]).unwrap_err().mend().contains("modprobe kvm_amd"));
    }
}
