#!/bin/sh
# Builds the images, starts the cluster and says how to connect. `make cluster` runs this.
set -eu
cd "$(dirname "$0")"

if ! docker compose version >/dev/null 2>&1; then
    echo "make cluster needs Docker with the Compose plugin" >&2
    exit 1
fi
if ! grep -qs '^TELETENSOR_TOKEN=.' .env; then
    touch .env
    chmod 600 .env
    printf '\nTELETENSOR_TOKEN=%s\n' "$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')" >>.env
fi
unset TELETENSOR_TOKEN  # Compose would prefer it to the file's, which is the one we print.

if [ -n "${GPU:-}${STATE:-}" ]; then
    export COMPOSE_FILE="compose.yaml${GPU:+:compose.gpu.yaml}${STATE:+:compose.state.yaml}"
fi

docker compose build worker0 client
if ! docker compose up --detach --wait --wait-timeout 300; then
    docker compose logs --tail 20 >&2
    exit 1
fi

published() { docker compose port "$1" "$2"; }
cat <<END

The cluster is up. To connect from this machine, after \`pip install .\`:

    export TELETENSOR_CLUSTER=$(published worker0 7100),$(published worker1 7100)
    export TELETENSOR_TOKEN=\$(sed -n 's/^TELETENSOR_TOKEN=//p' '$PWD/.env')
    python -c 'import teletensor as tt; print(tt.ones(3) + 1)'

From a container:  docker compose -f docker/compose.yaml run --rm client
Status pages:      http://$(published worker0 7180)/ and http://$(published worker1 7180)/
                   (any user name; the password is the token)
To stop it:        make cluster-down
END
