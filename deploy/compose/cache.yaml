# Adds a cache of packages to compose.yaml. docs/reference/deploy.md says how to start it.
x-mirrors: &mirrors
  environment:
    AENV_APT_PROXY: http://cache:3142
    AENV_PYTHON_INDEX: http://cache:3143/simple
    AENV_NPM_REGISTRY: http://cache:3144

services:
  node-1: *mirrors
  node-2: *mirrors

  cache:
    image: ${NGINX_IMAGE:-nginx:1.28}
    restart: unless-stopped
    environment:
      NGINX_ENTRYPOINT_LOCAL_RESOLVERS: "1"
      CACHE_SIZE: ${CACHE_SIZE:-50g}
      APT_HOSTS: ${APT_HOSTS:?put it in .env}
      PYTHON_UPSTREAM: ${PYTHON_UPSTREAM:?put it in .env}
      PYTHON_FILES_UPSTREAM: ${PYTHON_FILES_UPSTREAM:?put it in .env}
      NPM_UPSTREAM: ${NPM_UPSTREAM:?put it in .env}
    volumes:
      - ../helm/aenv/files/cache.conf.template:/etc/nginx/templates/default.conf.template:ro
      - cache:/var/cache/nginx

volumes:
  cache:
