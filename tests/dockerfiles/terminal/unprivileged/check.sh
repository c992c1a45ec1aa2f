#!/bin/sh
set -eux
test "$(id -un) $(stat -c %U . /locked | xargs)" = "agent agent root"
test "$(cat who)|$(xargs </tmp/number)" = "1500 60 /home/agent|1234 60"
