#!/bin/sh
set -eu
mkdir -p tree/share logs cache/deep
echo one >one.txt
touch two.txt "with space" tree/share/doc logs/a.log logs/keep.log cache/deep/x tree/share/b.pyc
chmod 644 tree/share/doc
touch -d @86400 one.txt
chown 123:123 one.txt
ln -s one.txt alias
ln -s /nowhere tree/link
