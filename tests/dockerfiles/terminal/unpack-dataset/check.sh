#!/bin/sh
set -eux
for dir in plain gz mixed xz zstd; do test "$(cat /$dir/data/rows.csv)" = a,b; done
test "$(stat -c '%u %h' /plain/data/rows.csv /xz/data/same.csv | xargs)" = "33 2 9 2"
test "$(zcat /mixed/notes.gz)" = notes
test -f /kept/data.tar.gz -a -f /copied/data.tar
