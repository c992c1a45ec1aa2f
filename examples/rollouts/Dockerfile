# A real Python project with its tests, for `aenv bench rollouts --template rollouts`:
#
#   aenv build examples/rollouts --name rollouts
FROM base
USER root
WORKDIR /project
RUN pip install pytest==8.3.5 setuptools==75.8.0 \
    && pip download click==8.1.7 --no-binary click --no-deps --no-build-isolation --dest /tmp \
    && tar --extract --file /tmp/click-8.1.7.tar.gz --strip-components 1 --no-same-owner \
    && rm /tmp/click-8.1.7.tar.gz
ENV PYTHONPATH=/project/src
