PYTHON ?= python3
VENV ?= .venv
# The tests mostly wait for real servers, so there are more workers than cores.
WORKERS ?= 8
# The supported versions, oldest first.
PYTHONS ?= 3.11 3.12 3.13
BIN := $(VENV)/bin
UV := $(BIN)/uv --quiet
PARALLEL := --numprocesses $(WORKERS) --dist worksteal
PROTOC := -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. protos/*.proto
# The tests start hundreds of processes, and each would compile the source afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test coverage test-all test-lowest test-prerelease lint bench traces protos reference docs

demo: $(VENV)/.demo protos
	$(BIN)/python -m examples.demo

test: $(VENV)/.test protos
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

coverage: $(VENV)/.test protos
	$(BIN)/python -m pytest $(PARALLEL) --cov $(ARGS)

# Each run has a fresh environment. They share the generated code, so they cannot run at once.
test-all:
	$(MAKE) --keep-going --jobs=1 $(addprefix test-,$(PYTHONS) lowest prerelease)

$(addprefix test-,$(PYTHONS)): test-%: $(VENV)/.uv
	$(call test_in,$*)

test-prerelease: $(VENV)/.uv
	$(call test_in,$(lastword $(PYTHONS)),--prerelease allow)

# The test tools need a later protobuf, and httpx2 a later h11 than the lowest httpcore asks for.
test-lowest: $(VENV)/.uv
	$(UV) pip compile pyproject.toml --python $(firstword $(PYTHONS)) --all-extras --no-deps \
		--resolution lowest-direct --no-emit-package protobuf > $(VENV)/lowest.txt
	echo h11 > $(VENV)/overrides.txt
	$(call test_in,$(firstword $(PYTHONS)),--group lowest --constraints $(VENV)/lowest.txt --overrides $(VENV)/overrides.txt)

# $(1) is the Python, and $(2) has options for the install.
define test_in
	$(UV) venv --clear --seed --python $(1) $(VENV)-$@
	$(UV) pip install --python $(VENV)-$@ --editable ".[all]" --group test $(2)
	$(VENV)-$@/bin/python $(PROTOC)
	$(VENV)-$@/bin/python -m pytest $(PARALLEL) $(ARGS)
endef

lint: $(VENV)/.test protos
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.docs
	$(BIN)/python docs/reference.py

# It fails on a broken link or anchor. The site is left in build/site.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build

bench: $(VENV)/.bench protos
	$(BIN)/python -m benchmarks $(ARGS)

traces: $(VENV)/.demo protos
	$(BIN)/python -m examples.traces

# Always compiled afresh: generated code runs only with a protobuf as new as its compiler.
protos: $(VENV)/.demo
	$(BIN)/python $(PROTOC)

$(VENV)/.uv: $(VENV)/.pip
	$(BIN)/python -m pip install --quiet uv
	@touch $@

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	@touch $@

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.demo $(VENV)/.test $(VENV)/.envoy $(VENV)/.bench $(VENV)/.docs: $(VENV)/.%: pyproject.toml $(VENV)/.pip
	$(BIN)/python -m pip install --quiet --editable ".[all]" --group $*
	@touch $@
