PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt
# Three workers keep two cores busy while tests wait for their child processes.
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist loadfile

.PHONY: setup demo test platforms full gpu lint settings pins

setup: .venv/.ready

.venv/.ready: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable '.[cpu,gpu,dev]'
	$(INSTALL) libtpu || echo 'Going on without libtpu. Nothing can run on a TPU or compile for one, and those tests skip.'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(PYTEST) --tier quick --ignore tests/platforms

# The audit, and other versions and programs, each in an environment of its own.
PLATFORMS ?= tests/platforms
platforms: setup
	$(PYTEST) --no-loadscope-reorder --tier quick $(PLATFORMS)

# With the other families, methods and launchers, and the slow platform tests. CI runs it weekly.
full: setup
	$(PYTEST)

# The CUDA tests and the benchmark against TRL, with no network. It writes gpu-report.md.
gpu: setup
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(BIN)/python -m benchmarks.gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck scripts/*.sh .ci/run .ci/environment

settings: setup
	$(BIN)/python -m xlatune.config.help docs/settings.md

# Writes down the versions now in .venv as the ones that CI installs.
pins:
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip --exclude uv > constraints.txt
