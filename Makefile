PYTHON ?= python3
BIN := .venv/bin
# `make bench PEERS_PYTHON=PATH` takes JAX, PyTorch and transformers from another environment.
PEERS = $(if $(PEERS_PYTHON),--peers-python '$(PEERS_PYTHON)')
# Newer generators emit code that protobuf 6.31.1, the oldest that TensorFlow allows, refuses.
GENERATOR := grpcio-tools==1.74.0
# What the generator makes, and where each is committed.
GENERATED := v1/worker_pb2:client/teletensor/_wire stock/stock_pb2:server/teletensor_server/frontends/stock \
	state/state_pb2:server/teletensor_server/durable
# `GPU=1` gives `cluster`, `wheels` and `kubernetes` their variants for NVIDIA GPUs.
IF_GPU = $(if $(GPU),-gpu)
# `STATE=1` gives the workers of `cluster` and `kubernetes` state folders.
IF_STATE = $(if $(STATE),-state)
# The marks of tests that have a target of their own.
ELSEWHERE := slow or cluster or tools or gpu
ON_GPU := $(addprefix tests/,array numpy autodiff tracing core interop sharing devices)

.PHONY: demo test test-all test-slow lint bench chart soak sweep generate check-generated clean
.PHONY: cluster cluster-down wheels kubernetes test-cluster test-tools test-gpu test-gpu-quick

demo: .venv/.server
	$(BIN)/teletensor demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not (long or $(ELSEWHERE))'

# The rest of what CI runs. It has a third process, as fault tests mostly sleep.
test-all: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'long and not ($(ELSEWHERE))'

# The tests that are about GPUs, on simulated ones.
test-gpu-quick: .venv/gpu/ready
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m gpu tests/gpu

# Those, and then the tests of results with a simulated GPU as their default device.
test-gpu: test-gpu-quick
	$(BIN)/pytest --numprocesses 2 --dist loadfile --gpu $(ON_GPU)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

test-cluster: .venv/.dev
	$(BIN)/pytest -m cluster

test-tools: .venv/.tools
	$(BIN)/pytest -m tools

cluster:
	@docker/cluster.sh

cluster-down:
	docker compose -f docker/compose.yaml --profile '*' down

# For building the images where there is no network. Run it on the same Python and platform.
wheels: | $(BIN)/python
	TENSORFLOW='$(TENSORFLOW)' $(BIN)/python docker/requirements.py server$(IF_GPU) >.venv/wheels.txt
	$(BIN)/python -m pip download --quiet --dest docker/wheels --only-binary :all: hatchling \
		-r .venv/wheels.txt

kubernetes:
	kubectl apply -k docker/kubernetes$(IF_GPU)$(IF_STATE)
	@token=$$(kubectl get secret teletensor -o 'jsonpath={.data.token}') || exit; \
		test -n "$$token" || \
		printf '{"stringData": {"token": "%s"}}' "$$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')" | \
		kubectl patch secret teletensor --patch-file /dev/stdin

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TensorFlow's code was compiled when it was installed, and an editable install's may never be.
bench: .venv/.bench
	$(BIN)/python -m compileall -q client server
	$(BIN)/teletensor bench --rounds 9 --save .venv/bench.json \
		$$($(BIN)/python benchmarks/installed_peers.py)
	$(BIN)/python -m benchmarks.programs $(PEERS)
	$(BIN)/python -m benchmarks.llama $(PEERS)
	$(BIN)/python -m benchmarks.sharding $(PEERS)
	$(BIN)/python -m benchmarks.gpt2
	$(BIN)/python -m benchmarks.keras_fit
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/stock_protocol.py
	$(BIN)/python -m benchmarks.wire
	$(BIN)/python benchmarks/loops.py
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.state

# From the last `make bench`.
chart:
	$(BIN)/python benchmarks/chart.py .venv/bench.json > docs/performance.svg

soak: .venv/.dev
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python -m benchmarks.kills

sweep: .venv/.dev
	$(BIN)/python -m benchmarks.sweep

generate: .venv/generated .venv/.dev
	for each in $(GENERATED); do cp .venv/generated/teletensor/$${each%:*}.py* $${each#*:}/; done
	$(BIN)/python tests/numpy/function_table.py > docs/numpy-functions.md

check-generated: .venv/generated
	@for each in $(GENERATED); do for file in .venv/generated/teletensor/$${each%:*}.py*; do \
		cmp -s $$file $${each#*:}/$${file##*/} || \
			{ echo "$${each#*:}/$${file##*/} is stale: run make generate"; exit 1; }; \
	done; done

clean:
	rm -rf .venv dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.server: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[server]'
	touch $@

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[server,examples,bench]'
	touch $@ .venv/.server

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[server,examples,dev]'
	touch $@ .venv/.server

.venv/.tools: .venv/.dev
	$(BIN)/python -m pip install --quiet --editable '.[ray]' s3fs selenium
	touch $@

# The wheel with CUDA's kernels, so that the real registry decides what a GPU runs. Without
# NVIDIA's libraries it never touches a real one. The simulator needs a C++ compiler.
.venv/gpu/wheel/ready: | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D)/site-packages \
		tensorflow==$$($(BIN)/python -m pip show tensorflow-cpu | sed -n 's/^Version: //p')
	touch $@

.venv/gpu/ready: .venv/gpu/wheel/ready $(wildcard tests/gpu/simulator/*) tests/gpu/build_simulator.py
	$(BIN)/python tests/gpu/build_simulator.py $(@D)/simulator/site-packages
	touch $@

# The generator needs an older protobuf than the rest, so it has an environment of its own.
.venv/generator/.ready: Makefile | $(BIN)/python
	$(PYTHON) -m venv .venv/generator
	.venv/generator/bin/python -m pip install --quiet $(GENERATOR)
	touch $@

.venv/generated: $(wildcard protos/teletensor/*/*.proto) .venv/generator/.ready
	rm -rf $@ $@.new && mkdir $@.new
	.venv/generator/bin/python -m grpc_tools.protoc -I protos --python_out=$@.new --pyi_out=$@.new \
		$(filter %.proto,$^)
	for file in $@.new/teletensor/state/*; do \
		sed 's/^from teletensor.v1 /from teletensor._wire /' $$file >$@.one && mv $@.one $$file; done
	mv $@.new $@
