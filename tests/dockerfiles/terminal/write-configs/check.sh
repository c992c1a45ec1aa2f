#!/bin/sh
set -eux
test "$(cat /etc/app.conf)" = "port=\"8080\" \$kept"
test "$(cat /opt/first /opt/second | xargs) $(stat -c %a /opt/first)" = "\$PORT 8080 755"
test "$(xargs </ran)" = "script 8080 own interpreter 8081 \$PORT exec \$PORT"
