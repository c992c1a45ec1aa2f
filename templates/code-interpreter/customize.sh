# shellcheck shell=sh
set -eu

python3 -m compileall -q /usr/lib/python3/dist-packages/aenv_interpreter

# Python searches the user's own packages only if their directory is there when it starts.
# Importing pyplot makes the cache of fonts.
# shellcheck disable=SC2016  # the inner shell expands it
setpriv --reuid=user --regid=user --init-groups env HOME=/home/user sh -euc '
    mkdir -p "$(python3 -m site --user-site)"
    MPLBACKEND=agg python3 -c "import matplotlib.pyplot"'

rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/aux-cache
rm -f /var/cache/apt/*.bin
find /var/log -type f -delete
