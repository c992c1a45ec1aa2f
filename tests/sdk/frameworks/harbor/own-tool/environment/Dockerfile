FROM ubuntu:22.04
ARG VERSION=1.2
ENV PATH=/opt/tool/bin:$PATH
RUN mkdir -p /opt/tool/bin \
    && printf '#!/bin/sh\necho %s\n' "$VERSION" > /opt/tool/bin/tool \
    && chmod +x /opt/tool/bin/tool
