#!/bin/sh
set -eux
test "$(pwd) $(tool)" = "/opt/tool-1.2/bin 22.04 4f2a"
test "$GREETING|$LITERAL|$LEGACY|${REVISION-}" = "two words|\$TAG|value with spaces|"
