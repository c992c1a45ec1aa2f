FROM ubuntu:22.04
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN if false | true; then exit 1; fi; echo {1..3} > /rows
# Neither the daemon nor the mount is there for the next step.
RUN setsid sleep 100000 & mkdir /db && mount -t tmpfs none /db && touch /db/lost /dev/shm/lock
RUN ! pidof sleep && [[ ! -e /db/lost && ! -e /dev/shm/lock ]]
CMD echo {a,b} > /dev/shm/started
