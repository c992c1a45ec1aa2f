#!/bin/sh
set -eux
test "$(xargs </installed)" = "left-pad downloaded 11 440"
for path in /var /cache /tmp/packages.txt /root/.token /src /scratch; do test ! -e $path; done
