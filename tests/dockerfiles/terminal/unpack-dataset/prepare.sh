#!/bin/sh
set -eu
mkdir data
echo a,b >data/rows.csv
ln data/rows.csv data/same.csv
tar --owner=33 -cf data.tar data
gzip -k data.tar
busybox bzip2 <data.tar >data.tar.bz2
xz -k data.tar
zstd -q data.tar
echo notes | gzip >notes.gz
