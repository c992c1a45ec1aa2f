# A small cluster on one machine. docs/reference/deploy.md says how to start it.
name: aenv

x-aenv: &aenv
  image: ${AENV_IMAGE:-aenv:0.1.0}
  restart: unless-stopped

x-database: &database
  AENV_DATABASE: postgres://aenv@postgres/aenv
  PGPASSWORD: ${POSTGRES_PASSWORD:?put it in .env}

x-checks: &checks
  interval: 2s
  timeout: 5s
  retries: 5
  start_period: 3m

x-node: &node
  <<: *aenv
  command: [serve, --role=node, --store=s3://aenv, --cluster-listen=0.0.0.0:7000, --listen=127.0.0.1:7001]
  environment:
    <<: *database
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_REGION: us-east-1
    AWS_ACCESS_KEY_ID: aenv
    AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?put it in .env}
  # For KVM, mounts, network namespaces and cgroups.
  privileged: true
  # It moves its sandboxes away before it ends.
  stop_grace_period: 5m
  healthcheck:
    <<: *checks
    test: [CMD, curl, -fsS, --noproxy, "*", http://127.0.0.1:7001/ready]
  depends_on:
    postgres: { condition: service_healthy }
    minio: { condition: service_healthy }

services:
  gateway:
    <<: *aenv
    command: [serve, --role=gateway, --listen=0.0.0.0:8000, --allow-plain-http]
    environment:
      <<: *database
      AENV_ADMIN_KEY: ${AENV_ADMIN_KEY:?put it in .env}
    user: "65532:65532"
    read_only: true
    cap_drop: [ALL]
    # It is plain HTTP, so on loopback only.
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 20s
    healthcheck:
      <<: *checks
      test: [CMD, curl, -fsS, --noproxy, "*", http://127.0.0.1:8000/health]
    depends_on:
      postgres: { condition: service_healthy }

  node-1:
    <<: *node
    hostname: node-1
    volumes: [node-1:/var/lib/aenv]

  node-2:
    <<: *node
    hostname: node-2
    volumes: [node-2:/var/lib/aenv]

  # Makes `base` from the copy in a node's image, unless it exists.
  templates:
    <<: *aenv
    restart: on-failure:5
    entrypoint: [sh, -c, echo oci:/usr/lib/aenv/images/base base | aenv pull --file -]
    environment:
      AENV_URL: http://gateway:8000
      AENV_API_KEY: ${AENV_ADMIN_KEY:?put it in .env}
    user: "65532:65532"
    read_only: true
    cap_drop: [ALL]
    depends_on:
      gateway: { condition: service_healthy }
      node-1: { condition: service_healthy }

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:15}
    restart: unless-stopped
    environment:
      POSTGRES_USER: aenv
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put it in .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      <<: *checks
      # Over TCP, which the server that makes the database at the first start does not offer.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=aenv]

  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
    restart: unless-stopped
    # A directory is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/aenv && exec minio server /data]
    environment:
      MINIO_ROOT_USER: aenv
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?put it in .env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: [minio:/data]
    healthcheck:
      <<: *checks
      test: [CMD, mc, ready, local]

volumes:
  node-1:
  node-2:
  postgres:
  minio:
