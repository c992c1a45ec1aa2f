# syntax=docker/dockerfile:1
FROM ubuntu:22.04
ARG PORT=8080
COPY <<EOF /etc/app.conf
port="$PORT" \$kept
EOF
COPY --chmod=755 <<-'first' <<second /opt/
	$PORT
	first
${PORT}
second
RUN <<EOF
set -e
# A comment here is the script's.
echo "script $PORT" > /ran
EOF
RUN <<EOF
#!/usr/bin/env bash
words=(own interpreter)
echo "${words[@]}" >> /ran
EOF
RUN cat <<A >> /ran && cat <<'B' >> /ran
$((PORT + 1))
A
$PORT
B
RUN ["/bin/sh", "-c", "echo \"$0\" >> /ran", "exec $PORT"]
