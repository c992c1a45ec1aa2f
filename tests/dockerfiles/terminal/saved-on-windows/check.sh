#!/bin/sh
set -eux
test "$(cat /numbers /text | xargs) $(wc -c </text) $TWO" = "1 2 line 5 2"
