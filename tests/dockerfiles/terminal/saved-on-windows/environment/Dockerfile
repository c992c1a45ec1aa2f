from busybox
env ONE=1 \
    # A comment inside a continued line.
    TWO=2

run echo "$ONE" \

    "$TWO" > /numbers
copy <<EOF /text
line
EOF
