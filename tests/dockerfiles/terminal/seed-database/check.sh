#!/bin/sh
set -eux
for _ in $(seq 60); do test -s /dev/shm/started || sleep 1; done
test "$(cat /rows /dev/shm/started | xargs)" = "1 2 3 a b"
