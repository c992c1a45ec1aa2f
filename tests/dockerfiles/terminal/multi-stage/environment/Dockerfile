ARG BUILDER=ubuntu:22.04
FROM --platform=$BUILDPLATFORM ${BUILDER} AS build
WORKDIR /src
RUN mkdir -p out/lib && echo 'echo tool' > out/tool && chmod 4750 out/tool && chown 5:6 out/lib \
    && echo a > out/lib/a.so && ln out/lib/a.so out/lib/b.so && ln -s tool out/alias

FROM build AS never
RUN exit 1

FROM busybox
COPY --from=build /src/out /opt/app
COPY --from=0 --chown=9 src/out/lib/*.so /libs/
COPY --from=build /src/out/alias /usr/bin/tool
RUN --mount=from=build,source=/src/out,target=/in cp /in/lib/a.so /mounted
