#!/bin/sh
set -eux
test "$(pwd) $(id -u) $FROM_IMAGE" = "/app 0 yes"
test "$(grep -c ' 404$' logs/access.log)" = 10
test ! -e generate.sh
# Only E2B's API adds these.
test ! -e /usr/bin/sudo
test "$(wc -l </etc/passwd)" = 1
