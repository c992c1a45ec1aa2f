#!/bin/sh
set -eux
test "$(cat /path)" = /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
test "$(pwd) $(readlink /bin/ls)" = "/ busybox"
