FROM scratch
COPY --from=busybox /bin /bin
RUN echo "$PATH" > /path
