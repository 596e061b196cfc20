# The version in .python-version if it is installed, else the default one. The second attempt runs
# outside the checkout, where a version manager does not insist on .python-version.
PRINT_PATH := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$$(cat .python-version) $(PRINT_PATH) 2>/dev/null || (cd / && python3 $(PRINT_PATH)))
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint stubs

demo: $(VENV)/installed
	$(BIN)/csp-server demo $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(VENV)/installed-dev
	$(BIN)/python -m grpc_tools.protoc -Ichargefed/protocol=proto --python_out=common --pyi_out=common proto/*.proto
	$(BIN)/python -m grpc_tools.protoc -Ichargefed/protocol=proto --grpc_python_out=common proto/service.proto

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed
