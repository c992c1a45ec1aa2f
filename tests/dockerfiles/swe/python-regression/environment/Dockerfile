FROM --platform=linux/x86_64 base
ARG DEBIAN_FRONTEND=noninteractive
ENV TZ=Etc/UTC
USER root
COPY repo /testbed
WORKDIR /testbed/
ARG REVISION
RUN git init -q && git add . \
    && git -c user.name=bench -c user.email=bench@example.test commit -qm "$REVISION"
COPY fix.patch /root/
