#!/bin/sh
set -eux
test "$(command -v python) $ACTIVE $TZ" = "/opt/envs/testbed/bin/python testbed Etc/UTC"
test "$(python -c 'import sys; print(sys.prefix)')" = /opt/envs/testbed
