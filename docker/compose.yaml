# `make cluster` writes a token to .env and brings this up. Put other variables there too.
name: teletensor

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args:
    BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
    TENSORFLOW: ${TENSORFLOW:-}

x-worker: &worker
  image: teletensor-worker
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 20s  # Longer than --grace.
  # --max-memory defaults to 80% of this.
  mem_limit: ${WORKER_MEMORY:-4g}
  memswap_limit: ${WORKER_MEMORY:-4g}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # /tmp is a volume, as uploaded files go there, and a tmpfs would count against the memory limit.
  volumes: ["data:/data", "tmp:/tmp"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-settings: &settings
  TELETENSOR_TOKEN: ${TELETENSOR_TOKEN:?run make cluster, which makes a token}
  TELETENSOR_DATA_ROOT: /data
  TELETENSOR_DATA_LISTEN: 0.0.0.0:7110  # For the workers and the client service. It is not published.
  TELETENSOR_PEERS: worker0:7100,worker0:7110,worker1:7100,worker1:7110

services:
  worker0:
    <<: *worker
    build: {<<: *build, target: worker}
    environment:
      <<: *settings
      # A client on the host dials the published port, which means nothing to the other worker.
      TELETENSOR_ADVERTISE: worker0:7100
    ports:
      - 127.0.0.1:${WORKER0_PORT:-7100}:7100
      - 127.0.0.1:${WORKER0_HTTP_PORT:-7180}:7180

  worker1:
    <<: *worker
    depends_on: [worker0]  # Which builds the image.
    environment:
      <<: *settings
      TELETENSOR_ADVERTISE: worker1:7100
    ports:
      - 127.0.0.1:${WORKER1_PORT:-7101}:7100
      - 127.0.0.1:${WORKER1_HTTP_PORT:-7181}:7180

  client:
    profiles: [client]
    image: teletensor-client
    pull_policy: never
    build: {<<: *build, target: client}
    environment:
      TELETENSOR_CLUSTER: worker0:7100,worker1:7100
      TELETENSOR_TOKEN: ${TELETENSOR_TOKEN}

  prometheus:
    profiles: [prometheus]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    mem_limit: 1g
    secrets: [token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090

secrets:
  token:
    environment: TELETENSOR_TOKEN

volumes:
  data:
  tmp:
  metrics:
