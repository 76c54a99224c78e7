PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint protos

demo: $(VENV)/.demo protos
	$(BIN)/python -m examples.demo

test: $(VENV)/.test protos
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.test protos
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Always compiled afresh: generated code runs only with a protobuf as new as its compiler.
protos: $(VENV)/.demo
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. protos/*.proto

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	@touch $@

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.demo $(VENV)/.test $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/.pip
	$(BIN)/python -m pip install --quiet --editable ".[all]" --group $*
	@touch $@
