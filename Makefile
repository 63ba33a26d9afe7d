PYTHON ?= python3
BACKEND ?= torch
BIN := .venv/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
REQUIREMENTS := pyproject.toml constraints.txt $(PLUGINS:%=%/pyproject.toml)
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# With tiny models, most of a test's time would go to optimising machine code.
QUICK := OMP_NUM_THREADS=1 JAX_DISABLE_MOST_OPTIMIZATIONS=1 \
	XLA_FLAGS="--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

.PHONY: demo test lint test-tpu gpu

demo: .venv/installed-$(BACKEND)
	$(BIN)/python examples/demo.py --backend $(BACKEND)

test: .venv/installed-dev
	$(QUICK) $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# libtpu is loaded only where there is no network. Without `unshare`, the tests skip and say why.
test-tpu: .venv-tpu/installed
	offline=$$(for flags in -n -rn; do unshare $$flags true 2>/dev/null && echo unshare $$flags && break; done); \
	$$offline .venv-tpu/bin/pytest tests/jax_backend/test_tpu_compile.py

# Installs nothing and needs no network: it runs in the environment that a GPU machine already has.
gpu:
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) benchmarks/gpu.py

.venv/installed-dev: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[dev]" $(PLUGINS:%=--editable %)
	touch $@

.venv/installed-%: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	touch $@

.venv-tpu/installed: $(REQUIREMENTS) | .venv-tpu/bin/python
	.venv-tpu/bin/python $(INSTALL) --editable ".[tpu]" pytest hypothesis
	touch $@

.PRECIOUS: %/bin/python
%/bin/python:
	$(PYTHON) -m venv $*
