# Each target sets up what it needs in .venv. Pass arguments as ARGS="...".
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard kernels/optim_kernels/cpu/csrc/*)

.PHONY: demo test test-packaging lint docs bench gpu-check

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile -m "not gpu and not packaging" $(ARGS)

# Builds the package and installs it into fresh environments, which takes minutes.
test-packaging: .venv/.dev
	$(BIN)/python -m pytest -m packaging $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/optim-factory list --markdown >docs/config.md
	$(BIN)/python scripts/api_reference.py >docs/api.md

bench: .venv/.demo
	$(BIN)/python -m benchmarks $(ARGS)

# This one installs nothing: it checks the torch that $(PYTHON) already has.
gpu-check:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(PYTHON) scripts/gpu_check.py $(ARGS)

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/.demo .venv/.dev: .venv/.%: $(BUILD_INPUTS) | .venv/.pip
	$(INSTALL) --editable . --group $*
	touch $@
