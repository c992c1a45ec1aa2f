ARG TAG=22.04
FROM ubuntu:$TAG
ARG TAG
ARG REVISION=unset
ARG ARCHIVE=tool-1.2.tar.gz
ENV TOOL_HOME=/opt/${ARCHIVE%%.tar*} \
    GREETING="two words" LITERAL='$TAG'
ENV PATH=$TOOL_HOME/bin:$PATH
ENV LEGACY value with ${MISSING:-spaces}
WORKDIR $TOOL_HOME
WORKDIR bin
RUN printf '#!/bin/sh\necho %s\n' "$TAG $REVISION $TARGETARCH" > tool && chmod +x tool
