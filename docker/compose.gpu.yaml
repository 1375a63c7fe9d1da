# Gives each worker of compose.yaml the machine's GPUs. `make cluster GPU=1` uses both files.
x-gpu: &gpu
  image: teletensor-worker-gpu
  # CUDA's libraries take a few GiB of the host's memory, outside --max-memory.
  mem_limit: ${WORKER_MEMORY:-16g}
  memswap_limit: ${WORKER_MEMORY:-16g}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  worker0:
    <<: *gpu
    build:
      args: {EXTRA: server-gpu}

  worker1: *gpu
