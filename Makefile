# Each target sets up what it needs in .venv. To use an environment of your own: make test VENV=path/to/it
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet $(PIP_FLAGS)

.PHONY: demo test test-all test-cpu test-thorough test-gpu lint format bench bench-gpu tune-gpu gpu-report

demo: $(VENV)/.run
	$(BIN)/manylora generate HuggingFaceTB/SmolLM2-135M-Instruct "What is a dog?" \
		--adapters examples/adapters --pp 2

# The tests start many Python processes. Without cached bytecode, each would compile Ray and transformers again.
unexport PYTHONDONTWRITEBYTECODE

# Three processes keep two cores busy, as the tests of Ray and Slurm often wait.
PYTEST := $(BIN)/pytest -q -n 3 --dist loadgroup --no-loadscope-reorder

# Lint runs beside the tests, since mypy alone would leave a core idle.
test: $(VENV)/.dev
	$(MAKE) --jobs 2 lint test-cpu
	if nvidia-smi --list-gpus >/dev/null 2>&1; then $(MAKE) test-gpu; fi

test-all: test
	$(MAKE) test-thorough

test-cpu: $(VENV)/.dev
	$(PYTEST) -m "not thorough"

test-thorough: $(VENV)/.dev
	$(PYTEST) -m thorough

# The GPU targets install nothing, so they work with no network: in .venv if it is there, else with $(PYTHON) as it is.
GPU_PYTHON = PYTHONPATH=$(CURDIR):$$PYTHONPATH $(firstword $(wildcard $(BIN)/python) $(PYTHON))

# This fails if it finds no usable GPU (tests/conftest.py).
test-gpu:
	MANYLORA_TEST_GPU=1 $(GPU_PYTHON) -m pytest -q -rs -n 4 tests/gpu

bench-gpu:
	$(GPU_PYTHON) benchmarks/gpu.py

tune-gpu:
	$(GPU_PYTHON) benchmarks/tune.py

gpu-report:
	$(GPU_PYTHON) benchmarks/gpu_report.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/cpu.py

# torch goes in first, so that nothing else pulls in another build of it.
$(VENV)/.torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip show --quiet torch 2>/dev/null || $(INSTALL) "$(TORCH)"
	touch $@

$(VENV)/.run: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.run
