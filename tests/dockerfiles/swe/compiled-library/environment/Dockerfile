FROM --platform=linux/x86_64 base
ARG DEBIAN_FRONTEND=noninteractive
ENV TZ=Etc/UTC
USER root
WORKDIR /testbed
COPY --chown=user Makefile answer.c ./
RUN chown user . && make answer
USER user
