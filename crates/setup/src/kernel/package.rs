//! The distribution's kernel package, downloaded and unpacked but never installed.

use std::fs;
use std::path::{Path, PathBuf};

use super::InstallError;
use crate::distribution::{Distribution, Family, field};
use crate::files::{self, At};
use crate::tool::{self, APT_CACHE, APT_GET, DPKG_DEB};

/// Unpacks the package in `scratch`, and returns the paths of the kernel's image and its modules.
/// It puts the kernel's licence and the way to its source in `home`, for those who pass it on.
pub(super) fn unpack(
    scratch: &Path,
    home: &Path,
    progress: &dyn Fn(&str),
) -> Result<(PathBuf, PathBuf), InstallError> {
    let family = Distribution::of_host()?.family;
    let (meta_packages, wanted) = match family {
        Family::Debian => {
            ("^linux-image-(6.12-)?cloud-amd64$", "cloud kernel of Linux 6.12 or later")
        }
        Family::Ubuntu => ("^linux-image-virtual$", "package `linux-image-virtual`"),
    };
    let names = tool::run(APT_CACHE.command()?.args(["search", "--names-only", meta_packages]))?;
    let mut records = String::new();
    for name in names.lines().filter_map(|line| line.split_whitespace().next()) {
        records += &tool::run(APT_CACHE.command()?.args(["show", name]))?;
    }
    let release = choose(family, &records).ok_or(InstallError::NoPackage(wanted))?;

    // Ubuntu, and Debian after 13, split a kernel over several packages.
    let image_package = format!("linux-image-{release}");
    let record = tool::run(APT_CACHE.command()?.args(["show", &image_package]))?;
    let mut packages = vec![image_package.as_str()];
    packages.extend(dependencies(&record).filter(|name| name.ends_with(release)));

    let (downloads, root) = (scratch.join("downloads"), scratch.join("package"));
    files::make_dir(&downloads)?;
    progress(&format!("downloading {image_package}"));
    tool::run(APT_GET.command()?.arg("download").args(&packages).current_dir(&downloads))
        .map_err(|source| InstallError::Download { packages: packages.join(" and "), source })?;
    for entry in fs::read_dir(&downloads).at("list", &downloads)? {
        let package = entry.at("list", &downloads)?.path();
        tool::run(DPKG_DEB.command()?.arg("--extract").arg(package).arg(&root))?;
    }

    let mut licences =
        packages.iter().map(|name| root.join(format!("usr/share/doc/{name}/copyright")));
    if let Some(licence) = licences.find_map(|path| fs::read(path).ok()) {
        files::publish(&home.join("copyright"), &licence)?;
    }
    if let Some(text) = source_notice(family, &record) {
        files::publish(&home.join("SOURCE"), text.as_bytes())?;
    }

    let find = |what: &str, places: [String; 2]| {
        let found = places.iter().map(|place| root.join(place)).find(|path| path.exists());
        found.ok_or_else(|| InstallError::IncompletePackage(what.to_owned()))
    };
    let modules = [format!("usr/lib/modules/{release}"), format!("lib/modules/{release}")];
    let images = [format!("boot/vmlinuz-{release}"), format!("{}/vmlinuz", modules[0])];
    Ok((find("vmlinuz", images)?, find("modules", modules)?))
}

/// A signed kernel's own source package has only signatures, so the one that it used comes first.
fn source_notice(family: Family, record: &str) -> Option<String> {
    let (package, built) = (field(record, "Package")?, field(record, "Version")?);
    let source = field(record, "Built-Using").or(field(record, "Source")).unwrap_or(package);
    let mut words = source.split([' ', '(', ')', '=', ',']).filter(|word| !word.is_empty());
    let (name, version) = (words.next()?, words.next().unwrap_or(built));
    let archive = match family {
        Family::Debian => "https://snapshot.debian.org/package",
        Family::Ubuntu => "https://launchpad.net/ubuntu/+source",
    };
    Some(format!(
        "This Linux kernel and its modules are those of {}'s package {package} {built}.\n\
         They are under the GNU General Public License, version 2; see `copyright`.\n\n\
         Their source is the package {name} {version}:\n\n    \
         apt-get source {name}={version}\n    {archive}/{name}/{version}/\n",
        family.name()
    ))
}

fn dependencies(record: &str) -> impl Iterator<Item = &str> {
    let list = field(record, "Depends").unwrap_or_default();
    list.split(',').filter_map(|dependency| dependency.split_whitespace().next())
}

/// The newest release that a meta-package names. On Debian, 6.12 beats later series.
fn choose(family: Family, records: &str) -> Option<&str> {
    const TESTED: &[u32] = &[6, 12];
    records
        .split("\n\n")
        .flat_map(dependencies)
        .filter_map(|name| name.strip_prefix("linux-image-"))
        .map(|release| {
            let numbers = release.split(|c: char| !c.is_ascii_digit());
            (numbers.filter_map(|number| number.parse().ok()).collect::<Vec<u32>>(), release)
        })
        .filter(|(version, _)| family == Family::Ubuntu || version.as_slice() >= TESTED)
        .max_by_key(|(version, _)| (version.starts_with(TESTED), version.clone()))
        .map(|(_, release)| release)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(family: Family, releases: &[&str]) -> Option<String> {
        let record = |release| format!("Depends: kmod, linux-image-{release} (= 1)\n\n");
        choose(family, &releases.iter().map(record).collect::<String>()).map(str::to_owned)
    }

    #[test]
    fn debian_gets_the_newest_6_12_or_else_a_later_series() {
        let all = ["6.1.0-59-cloud", "6.17.2-cloud", "6.12.95-cloud", "6.12.122-cloud"];
        assert_eq!(chosen(Family::Debian, &all).unwrap(), "6.12.122-cloud");
        assert_eq!(chosen(Family::Debian, &all[..2]).unwrap(), "6.17.2-cloud");
        assert_eq!(chosen(Family::Debian, &all[..1]), None);
    }

    #[test]
    fn the_source_is_the_kernels_and_not_that_of_its_signatures() {
        for (fields, source) in [
            (
                "Source: linux-signed (6.1+1)\nBuilt-Using: linux (= 6.1-2), other (= 1)",
                "linux=6.1-2",
            ),
            ("Source: linux (6.1-3)", "linux=6.1-3"),
            ("Source: linux", "linux=6.1-1"),
        ] {
            let record = format!("Package: linux-image-6.1\nVersion: 6.1-1\n{fields}\n");
            let notice = source_notice(Family::Debian, &record).unwrap();
            assert!(notice.contains(&format!("apt-get source {source}\n")), "{notice}");
        }
    }

    #[test]
    fn ubuntu_gets_its_newest() {
        let all = ["6.8.0-100-generic", "6.8.0-31-generic"];
        assert_eq!(chosen(Family::Ubuntu, &all).unwrap(), "6.8.0-100-generic");
    }
}
