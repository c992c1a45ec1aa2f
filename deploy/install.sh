#!/bin/sh
# Installs or upgrades aenv from a release, on any x86-64 Linux with glibc.
set -eu

usage() {
    cat <<TEXT
usage: sudo sh install.sh [OPTION]... [RELEASE]

RELEASE is a directory or an https:// URL that has the release's files [default: ${release:-none}]

  --prefix DIR   where bin, lib and share go [default: /usr/local]
  --no-base      leave out the image of the template 'base'
  --no-service   neither enable nor start the systemd unit
  --no-check     install even if 'aenv doctor' finds that sandboxes cannot run
TEXT
}

die() {
    printf 'error: %s\n  hint: %s\n' "$1" "$2" >&2
    exit 1
}

parse() {
    # scripts/package --url fills this in.
    release=''
    [ ! -f "$0" ] || [ ! -f "$(dirname "$0")/SHA256SUMS" ] || release=$(dirname "$0")
    prefix=/usr/local base=yes service=yes check=yes
    while [ $# -gt 0 ]; do
        case $1 in
        --prefix) prefix=${2:?needs a directory} && shift ;;
        --no-base) base= ;;
        --no-service) service= ;;
        --no-check) check= ;;
        -h | --help) usage && exit ;;
        -*) die "unknown option $1" "--help lists them" ;;
        *) release=${1%/} ;;
        esac
        shift
    done
    case $release in
    '') die "no release is named" "give the directory or the URL that has SHA256SUMS" ;;
    https://*) command -v curl >/dev/null || die "curl is not installed" "install it" ;;
    *://*) die "$release is not an https:// URL" "download the files, and give their directory" ;;
    esac
    # It goes into the unit, which has a quoting of its own.
    case $prefix in
    [!/]* | *[!A-Za-z0-9/._+-]*)
        die "cannot install in '$prefix'" "give an absolute path of letters, digits and ._+-"
        ;;
    esac
}

check_machine() {
    [ "$(uname -sm)" = "Linux x86_64" ] ||
        die "the server needs x86-64 Linux, and this is $(uname -sm)" \
            "the release's aenv-client files have the client commands alone"
    [ "$(id -u)" = 0 ] || die "installing needs root" "run it with sudo"
    # Before the download, as no package mends this on Ubuntu 22.04 or RHEL 9.
    case $check$(mke2fs -V 2>&1 || true) in
    "yesmke2fs 1.4"[0-6]*)
        die "aenv needs e2fsprogs 1.47 or later, and this distribution is older" \
            "run aenv's container image here, or use Debian 12 or Ubuntu 24.04"
        ;;
    esac
    if [ "$service" ] && [ -f /usr/lib/systemd/system/aenv.service ] && [ "$prefix" != /usr ]; then
        die "aenv is installed in /usr already" "upgrade its package, or remove that first"
    fi
}

fetch() {
    case $release in
    https://*) curl --fail --silent --show-error --location --proto =https -o "$work/$1" "$release/$1" ;;
    *) cp "$release/$1" "$work/$1" ;;
    esac || die "cannot get $release/$1" "check the release's address"
}

# Unpacks the release's file whose name ends in $1, once its checksum holds. False if it has none.
unpack() {
    line=$(grep -E "^[0-9a-f]{64}  aenv-[0-9][A-Za-z0-9.+-]*$1\$" "$work/SHA256SUMS" | head -n 1)
    [ "$line" ] || return 1
    name=${line#*  }
    echo "getting $name" >&2
    fetch "$name"
    (cd "$work" && echo "$line" | sha256sum -c >/dev/null 2>&1) ||
        die "$name does not have the checksum in SHA256SUMS" "get the release again; nothing was installed"
    tar -xf "$work/$name" -C "$work/new" --strip-components 1 --no-same-owner ||
        die "cannot unpack $name" "see that $prefix has room"
    rm "$work/$name"
}

check_release() {
    version=$("$work/new/bin/aenv" --version) ||
        die "the release's program does not run here" "it needs a newer glibc; 'cargo install' builds one that fits"
    # On a data directory of its own, so that it touches no running server's.
    if [ "$check" ] && ! "$work/new/bin/aenv" doctor --data-dir "$work/data" >"$work/report"; then
        cat "$work/report" >&2
        die "this machine cannot run sandboxes yet" "mend the failures above, or give --no-check"
    fi
    [ ! "$check" ] || grep -A 1 '^warning' "$work/report" >&2 || true
}

# By renaming, as the old program may be running.
place() {
    mkdir -p "$prefix/bin" "$prefix/lib/systemd/system" "$prefix/share"
    cp -R "$work/new/share/." "$prefix/share"
    sed "s|^ExecStart=/usr/|ExecStart=$prefix/|" "$work/new/$unit" >"$prefix/$unit"
    mv "$work/new/bin/aenv" "$prefix/bin/.aenv.new"
    [ ! -e "$prefix/lib/aenv" ] || mv "$prefix/lib/aenv" "$work/old"
    mv "$work/new/lib/aenv" "$prefix/lib/aenv"
    # Under SELinux, systemd starts only what has the label of a program.
    ! command -v restorecon >/dev/null || restorecon "$prefix/bin/.aenv.new" || true
    mv -f "$prefix/bin/.aenv.new" "$prefix/bin/aenv"
    echo "installed $version in $prefix" >&2
}

start() {
    aenv=$prefix/bin/aenv
    if [ ! "$service" ] || [ ! -d /run/systemd/system ]; then
        printf 'Next:\n  sudo %s setup\n  sudo %s serve\n' "$aenv" "$aenv" >&2
        return
    fi
    systemctl daemon-reload
    systemctl enable --quiet "$prefix/$unit"
    # This leaves the sandboxes of an older server running.
    systemctl restart aenv.service || die "the server did not start" "'journalctl -u aenv' says why"
    printf 'The server is running. Next:\n  sudo %s setup\n  sudo %s start base\n' "$aenv" "$aenv" >&2
}

# In a function, so that half a download of this script does nothing.
main() {
    unit=lib/systemd/system/aenv.service
    parse "$@"
    check_machine
    umask 022
    mkdir -p "$prefix/lib"
    work=$(mktemp -d "$prefix/lib/.aenv-install.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    trap 'exit 130' INT TERM HUP
    mkdir "$work/new"
    fetch SHA256SUMS
    unpack '-x86_64-linux\.tar\.gz' || die "SHA256SUMS lists no tarball of aenv" "check the release's address"
    [ ! "$base" ] || unpack '-base\.tar' || true
    check_release
    place
    start
}

main "$@"
