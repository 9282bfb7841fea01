PYTHON ?= python3
BIN := .venv/bin
PROTO_BIN := .venv-proto/bin

.PHONY: demo test test-docker test-services test-kubernetes lint format stubs check-stubs docs status

demo: .venv/installed
	$(BIN)/fedgant run

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-docker: .venv/installed-dev
	$(BIN)/pytest -m docker

test-services: .venv/installed-dev
	$(BIN)/pytest -m services

test-kubernetes: .venv/installed-dev
	$(BIN)/pytest -m kubernetes

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/installed
	$(BIN)/python scripts/write_config_reference.py

# Asks the Compose coordinator while it runs, and reads the newest run folder afterwards.
status:
	@if [ -n "$$(docker compose ps --quiet --status running coordinator)" ]; then \
		docker compose exec -T coordinator fedgant status 127.0.0.1:50051 $(ARGS); \
	else \
		docker compose --progress quiet run --rm --no-deps -T coordinator status /runs $(ARGS); \
	fi

generate_stubs = PATH="$(PROTO_BIN):$$PATH" $(PROTO_BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	fedgant/proto/coordinator.proto

stubs: .venv-proto/installed
	$(call generate_stubs,proto)

# The committed stubs are fresh, and load on the oldest gRPC and protobuf that we allow.
check-stubs: .venv-proto/installed
	rm -rf .venv-proto/fresh && mkdir .venv-proto/fresh
	$(call generate_stubs,.venv-proto/fresh)
	for stub in .venv-proto/fresh/fedgant/proto/*; do diff $$stub proto/fedgant/proto || exit 1; done
	PYTHONPATH=proto $(PROTO_BIN)/python -c "import fedgant.proto.coordinator_pb2_grpc"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedgant needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing fedgant and PyTorch into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	@echo "Installing fedgant, PyTorch and the test tools into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed

.venv-proto/installed: proto/requirements.txt
	$(PYTHON) -m venv .venv-proto
	$(PROTO_BIN)/pip install --quiet --requirement $<
	@touch $@
