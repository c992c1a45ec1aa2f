FROM busybox
COPY <<EOF /srv/index.html
it works
EOF
ENTRYPOINT ["httpd", "-f", "-h", "/srv"]
CMD ["-p", "8080"]
