FROM ubuntu:22.04
USER agent
WORKDIR /home/agent
