# Each target sets up what it needs in .venv or .venv-*. Pass arguments as ARGS="...".
PYTHON ?= python3
MICROMAMBA ?= micromamba
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kernels/optim_kernels/backends/cpu/csrc/*)
PARALLEL := -n 2 --dist loadfile
MAIN_TESTS := -m "not gpu and not llamafactory and not packaging and not stacks and not trainers"

.PHONY: demo test test-stacks test-oldest test-newest test-llamafactory test-trainers
.PHONY: test-packaging lint docs bench gpu-check

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) $(MAIN_TESTS) $(ARGS)

# DeepSpeed looks for ninja on the PATH.
test-stacks: .venv/.stacks
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m stacks $(ARGS)

# These three need micromamba, since PyPI has only CUDA builds of their torch.
# conda-forge's Inductor looks for its headers under CONDA_PREFIX.
test-oldest: .venv-oldest/.installed
	CONDA_PREFIX="$(CURDIR)/.venv-oldest" OMP_NUM_THREADS=1 \
		.venv-oldest/bin/python -m pytest $(PARALLEL) $(MAIN_TESTS) $(ARGS)

test-llamafactory: .venv-llamafactory/.installed
	OMP_NUM_THREADS=1 .venv-llamafactory/bin/python -m pytest -m "" \
		tests/llamafactory tests/cli/test_llamafactory.py tests/test_versions.py $(ARGS)

# make test-trainers WALL_X=../wall-x MINDSPEED_MM=../MindSpeed-MM MINDSPEED=../MindSpeed
# A trainer whose checkout is left out is skipped. CI has no checkouts.
CHECKOUTS = $(abspath $(WALL_X) $(MINDSPEED_MM) $(MINDSPEED))
test-trainers: checkouts .venv-trainers/.installed
	OMP_NUM_THREADS=1 .venv-trainers/bin/python -m pytest -m trainers tests/trainers \
		-o pythonpath=". $(CHECKOUTS)" $(ARGS)

.PHONY: checkouts
checkouts:
	@test -n "$(CHECKOUTS)" || { echo "Set WALL_X, or MINDSPEED_MM and MINDSPEED, to checkouts."; false; }
	@test -z "$(WALL_X)" || ls -d $(abspath $(WALL_X))/wall_x
	@test -z "$(MINDSPEED_MM)$(MINDSPEED)" || \
		ls -d $(abspath $(MINDSPEED_MM))/mindspeed_mm $(abspath $(MINDSPEED))/mindspeed

# Whatever pip gives a new user today. That is a CUDA build of several gigabytes, so CI leaves it out.
test-newest: .venv-newest/.installed
	OMP_NUM_THREADS=1 .venv-newest/bin/python -m pytest $(PARALLEL) $(MAIN_TESTS) $(ARGS)

# Builds the package and installs it into fresh environments, which takes minutes.
test-packaging: .venv/.dev
	$(BIN)/python -m pytest -m packaging $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/optim-factory list --markdown >docs/reference/keys.md
	$(BIN)/python scripts/api_reference.py >docs/reference/api.md

bench: .venv/.demo
	$(BIN)/python -m benchmarks $(ARGS)

# This one installs nothing: it checks the torch that $(PYTHON) already has.
gpu-check:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(PYTHON) scripts/gpu_check.py $(ARGS)

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/.demo .venv/.dev .venv/.stacks: .venv/.%: $(BUILD_INPUTS) constraints.txt | .venv/.pip
	$(INSTALL) --editable . --group $*
	touch $@

.venv-newest/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install "pip>=25.1"
	$(@D)/bin/python -m pip install --upgrade torch --editable ".[plot,transformers]" --group dev
	touch $@

CONDA_oldest := pytorch-cpu=2.6.0 numpy=1.26
CONDA_llamafactory := pytorch-cpu=2.7.1 torchaudio torchvision
CONDA_trainers := pytorch-cpu=2.7.1  # MindSpeed-MM patches the FSDP2 of this release.
GROUP_oldest := test
GROUP_llamafactory := llamafactory
GROUP_trainers := trainers

.venv-oldest/.torch .venv-llamafactory/.torch .venv-trainers/.torch: .venv-%/.torch:
	$(MICROMAMBA) create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels \
		--channel conda-forge python=3.11 "pip>=25.1" $(CONDA_$*)
	touch $@

# torch is not constrained here: tests/test_versions.py checks that pip left it alone.
.venv-%/.installed: $(BUILD_INPUTS) constraints-%.txt .venv-%/.torch
	$(@D)/bin/python -m pip install --constraint constraints-$*.txt \
		--editable ".[plot,transformers]" --group $(GROUP_$*)
	touch $@
