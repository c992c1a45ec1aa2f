FROM ubuntu:22.04
WORKDIR /app
COPY numbers.txt .
