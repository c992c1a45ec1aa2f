FROM busybox
ADD data.tar /plain
ADD data.tar.gz /gz/
ADD data.tar.bz2 notes.gz /mixed/
ADD --chown=9:9 data.tar.xz /xz
ADD data.tar.zst /zstd
ADD --unpack=false data.tar.gz /kept/
COPY data.tar /copied/
