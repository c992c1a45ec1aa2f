FROM --platform=linux/x86_64 base
ARG DEBIAN_FRONTEND=noninteractive
ENV TZ=Etc/UTC
USER root
COPY ./setup_env.sh /root/
RUN sed -i -e 's/\r$//' /root/setup_env.sh
RUN chmod +x /root/setup_env.sh
RUN /bin/bash -c "source ~/.bashrc && /root/setup_env.sh"
WORKDIR /testbed/
ENV PATH=/opt/envs/testbed/bin:$PATH
RUN echo "export ACTIVE=testbed" > /etc/profile.d/testbed.sh
