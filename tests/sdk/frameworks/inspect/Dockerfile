FROM ubuntu:22.04
WORKDIR /work
COPY <<EOF /work/factor
6
EOF
