# shellcheck shell=sh
set -eu

useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# The SDKs run every command in a login shell, and starting `id` is half of the time that takes.
# shellcheck disable=SC2016  # the login shell expands it
sed -i 's/\$(id -u)/${EUID:-&}/' /etc/profile

# The sandbox is the virtual environment.
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >/etc/pip.conf
if [ -x /usr/bin/yarnpkg ] && [ ! -e /usr/bin/yarn ]; then
    ln -s /usr/bin/yarnpkg /usr/local/bin/yarn
fi
mkdir -p /code
chmod -R a+rwX /code /usr/local

# What came from the host that built it.
rm -f /etc/hostname /etc/resolv.conf /etc/machine-id /var/lib/dbus/machine-id
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/aux-cache
find /var/log -type f -delete
