#!/bin/sh
set -eux
test "$(id -un) $(./answer)" = "user 42"
make -q answer
