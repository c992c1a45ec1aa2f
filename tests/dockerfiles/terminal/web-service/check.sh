#!/bin/sh
set -eux
for _ in $(seq 60); do
    if wget -qO- http://127.0.0.1:8080 >/tmp/page; then break; fi
    sleep 1
done
test "$(cat /tmp/page)" = "it works"
