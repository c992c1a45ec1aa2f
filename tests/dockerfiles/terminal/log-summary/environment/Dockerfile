FROM ubuntu:22.04
LABEL task="log-summary" difficulty=easy
MAINTAINER nobody
WORKDIR /app
COPY generate.sh .
RUN mkdir logs && sh generate.sh > logs/access.log && rm generate.sh
EXPOSE 80
VOLUME /app/logs
STOPSIGNAL SIGINT
HEALTHCHECK --interval=5s CMD false
