#!/bin/sh
set -eux
test "$(git log --format=%s)" = 4f2a
if python -S test_ranges.py; then exit 1; fi
git apply /root/fix.patch
python -S test_ranges.py
