#!/bin/sh
set -eux
test "$(cd all && find . | sort | tr '\n' ' ')" = ". ./.dockerignore ./alias ./logs ./logs/keep.log \
./one.txt ./tree ./tree/link ./tree/share ./tree/share/doc ./two.txt ./with space "
test "$(echo texts/*)" = "texts/one.txt texts/two.txt"
test "$(stat -c '%u:%g %a %Y' /made/for/app) $(stat -c %u /made)" = "70:80 600 86400 70"
test "$(stat -c '%u:%g %a' /merged/share/doc) $(stat -c %u /merged all/one.txt | xargs)" = "7:50 755 0 0"
test -e /merged/old -a -f /merged/one.txt -a -f /plain/doc -a -f "with space"
test -L /share -a -f /usr/share/doc
# A link that is named is followed, and one in a directory is not.
test ! -L alias -a "$(cat alias)" = one -a "$(readlink /merged/link)" = /nowhere
