# shellcheck shell=sh
set -eu

usermod --append --groups docker user

# Nothing may wake by the clock in every sandbox at once.
rm -f /etc/systemd/system/timers.target.wants/*.timer

rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/aux-cache
rm -f /var/cache/apt/*.bin
find /var/log -type f -delete
