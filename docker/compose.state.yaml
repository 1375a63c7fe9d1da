# Gives each worker of compose.yaml a state folder. `make cluster STATE=1` uses both files.
x-state: &state
  stop_grace_period: 40s  # Longer than --grace and a last snapshot.
  environment:
    TELETENSOR_STATE_DIR: /state/worker
    TELETENSOR_MAX_DISK: ${WORKER_DISK:-0}

services:
  worker0:
    <<: *state
    volumes: ["state0:/state"]

  worker1:
    <<: *state
    volumes: ["state1:/state"]

volumes:
  state0:
  state1:
