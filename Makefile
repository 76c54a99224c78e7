PYTHON ?= python3
VENV ?= .venv
# The tests mostly wait for real servers, so there are more workers than cores.
WORKERS ?= 8
BIN := $(VENV)/bin

.PHONY: demo test test-lowest lint bench traces protos reference

demo: $(VENV)/.demo protos
	$(BIN)/python -m examples.demo

test: $(VENV)/.test protos
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal $(ARGS)

# pip cannot resolve the lowest httpcore beside httpx2, or the lowest protobuf beside the test tools.
test-lowest:
	$(MAKE) .venv-lowest/.test protos VENV=.venv-lowest CONSTRAINTS="--constraint .venv-lowest/resolvable.txt"
	.venv-lowest/bin/python -m pip install --quiet --no-deps $$(grep ^httpcore= .venv-lowest/lowest.txt)
	$(MAKE) test VENV=.venv-lowest

lint: $(VENV)/.test protos
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.test
	$(BIN)/python docs/reference.py

bench: $(VENV)/.bench protos
	$(BIN)/python -m benchmarks $(ARGS)

traces: $(VENV)/.demo protos
	$(BIN)/python -m examples.traces

# Always compiled afresh: generated code runs only with a protobuf as new as its compiler.
protos: $(VENV)/.demo
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. protos/*.proto

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	@touch $@

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.demo $(VENV)/.test $(VENV)/.envoy $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/.pip
	grep -oE '"[a-z][a-z0-9-]*(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/"|\[[a-z]+\]//g; s/>=/==/' > $(VENV)/lowest.txt
	grep -vE '^(httpcore|protobuf)=' $(VENV)/lowest.txt > $(VENV)/resolvable.txt
	$(BIN)/python -m pip install --quiet --editable ".[all]" --group $* $(CONSTRAINTS)
	@touch $@
