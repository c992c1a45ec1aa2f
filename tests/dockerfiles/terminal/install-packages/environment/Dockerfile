FROM busybox
RUN --mount=type=cache,target=/var/cache/packages echo downloaded > /var/cache/packages/left-pad
RUN --mount=type=cache,id=/var/cache/packages,target=/cache,ro \
    --mount=type=bind,source=packages.txt,target=/tmp/packages.txt \
    --mount=type=secret,id=token,target=/root/.token,mode=0440 \
    --mount=type=secret,id=absent \
    cat /tmp/packages.txt "/cache/$(cat /tmp/packages.txt)" > /installed \
    && stat -c '%s %a' /root/.token >> /installed \
    && ! touch /tmp/packages.txt && ! touch /cache/x && test ! -e /run/secrets/absent
RUN --mount=target=/src,rw --mount=type=tmpfs,target=/scratch,size=1m --network=none \
    touch /src/built /scratch/x && ! dd if=/dev/zero of=/scratch/big bs=1M count=2
