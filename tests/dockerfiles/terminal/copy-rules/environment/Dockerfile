FROM busybox
RUN printf 'app:x:70:80::/:/bin/sh\n' >> /etc/passwd && printf 'staff:x:50:\n' >> /etc/group \
    && mkdir -p /usr/share /merged && ln -s usr/share /share && touch /merged/old
WORKDIR /work
COPY . all
COPY *.txt optional* texts/
COPY --chown=app --chmod=600 one.txt /made/for/app
COPY --chown=7:staff --chmod=a+x tree /merged
COPY --link tree/share/ /plain/
COPY tree /
COPY one.txt /merged
COPY ["with space", "alias", "./"]
