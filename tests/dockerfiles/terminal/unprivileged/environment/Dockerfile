FROM ubuntu:22.04
RUN echo 'agent:x:1500:1500::/home/agent:/bin/bash' >> /etc/passwd \
    && printf 'agent:x:1500:\nteam:x:60:agent\n' >> /etc/group
WORKDIR /locked
USER agent
WORKDIR /home/agent
RUN echo "$(id -G) $HOME" > who && ! touch /locked/file
USER 1234:60
RUN id -u > /tmp/number && id -G >> /tmp/number
USER agent
