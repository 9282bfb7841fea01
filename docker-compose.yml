# CLIENTS=5 docker compose up
#
# docs/deployment.md explains CLIENTS, CONFIG, DATA, MODEL, STATUS_PORT, DASHBOARD_PORT, RUN_AS,
# TORCH and TORCH_INDEX, and SEATS and TLS_PORT, with which remote clients join.

x-fedgant: &fedgant
  image: fedgant
  user: ${RUN_AS:-1000:1000}
  # Relative paths in the config, and a module:function model, are found in DATA.
  working_dir: /data
  # The image is built here, and the name must never be looked up in a registry.
  pull_policy: never

x-data: &data
  type: bind
  # Without DATA, any folder that exists will do.
  source: ${DATA:-./docker}
  target: /data
  read_only: true
  bind: { create_host_path: false }

x-runs: &runs
  type: bind
  source: ./runs
  target: /runs

services:
  # ./runs belongs to whoever made the checkout. This lets the containers' group write there.
  permissions:
    <<: *fedgant
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        TORCH: ${TORCH:-}
        TORCH_INDEX: ${TORCH_INDEX:-}
    pull_policy: build
    user: "0:0"
    network_mode: none
    working_dir: /
    environment:
      RUN_AS: ${RUN_AS:-1000:1000}
    # The replicas begin their logs in one closed file, which an earlier RUN_AS may have made.
    entrypoint:
      - sh
      - -ec
      - |
        mkdir -p /runs/clients
        chgrp "$${RUN_AS#*:}" /runs /runs/clients
        chmod g+rwx /runs /runs/clients
        chown -fh "$$RUN_AS" /runs/clients/sent.log || true
    volumes: [*runs]

  coordinator:
    <<: *fedgant
    command: >-
      serve /config --runs /runs --listen 0.0.0.0:50051 --insecure
      ${TLS_PORT:+--listen-tls 0.0.0.0:50052}
      --set federation.clients=${SEATS:-${CLIENTS:-4}} ${DATA:+--set data.root=/data}
    ports:
      # The plaintext listener is for the replicas, and for status on this host alone.
      - 127.0.0.1:${STATUS_PORT:-50051}:50051
      # Without TLS_PORT nothing listens here, and the mapping stays on loopback.
      - ${TLS_PORT:-127.0.0.1:}:50052
    volumes:
      - *runs
      - *data
      - downloads:/cache
      - type: bind
        source: ${CONFIG:-./common/fedgant/common/config/demo.yaml}
        target: /config
        read_only: true
        bind: { create_host_path: false }
    healthcheck:
      test: [CMD, python, /src/docker/healthcheck.py]
      interval: 5s
      timeout: 10s
      # The coordinator fetches and reads its data before it listens.
      start_period: 30m
    depends_on:
      permissions: { condition: service_completed_successfully }

  client:
    <<: *fedgant
    command: >-
      join coordinator:50051 --states /state --share-samples --share-models
      ${DATA:+--data-root /data} ${MODEL:+--model $MODEL}
    deploy:
      replicas: ${CLIENTS:-4}
    # When CLIENTS grows, Compose starts the added replicas and leaves the exited ones alone.
    # A label that changes with it makes Compose replace them all.
    labels:
      fedgant.clients: ${CLIENTS:-4}
    volumes:
      - *data
      - downloads:/cache
      # A replica may get another shard next time, so its state folder goes by run and shard.
      - ./runs/clients:/state
    depends_on:
      coordinator: { condition: service_healthy }

  # The live page, at http://localhost:8050. It reads the run's folder, which has the report too.
  dashboard:
    <<: *fedgant
    command: dashboard /runs --listen 0.0.0.0:${DASHBOARD_PORT:-8050} --exit-when-done
    working_dir: /
    ports:
      # It has no password, so it is for this host alone.
      - 127.0.0.1:${DASHBOARD_PORT:-8050}:${DASHBOARD_PORT:-8050}
    volumes: [*runs]
    depends_on:
      coordinator: { condition: service_healthy }

volumes:
  downloads:
