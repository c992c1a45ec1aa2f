#!/bin/sh
set -eux
test "$(stat -c '%a %u' /opt/app/tool /opt/app/lib | xargs)" = "4750 0 755 5"
test "$(stat -c '%u:%g %h' /libs/b.so) $(readlink /opt/app/alias)" = "9:9 2 tool"
test "$(sh /usr/bin/tool) $(cat /mounted)" = "tool a"
test ! -e /src -a ! -e /in -a ! -e /bin/bash
