PYTHON ?= python3
BACKEND ?= torch
BIN := .venv/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
REQUIREMENTS := pyproject.toml constraints.txt $(PLUGINS:%=%/pyproject.toml)
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# With tiny models, most of a test's time would go to optimising machine code, and to making bytecode again.
QUICK_COMPILES := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 JAX_DISABLE_MOST_OPTIMIZATIONS=1 \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
	XLA_FLAGS="--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

# What GPU images tend to lack, and the two packages that cattrs needs in a recent version.
GPU_PACKAGES ?= array-api-compat attrs cattrs ruamel.yaml typing-extensions
GPU_PYTHON_VERSION ?= 3.12
GPU_PYTHON := PYTHONUNBUFFERED=1 PYTHONPATH="$(CURDIR)/build/gpu-site$(if $(PYTHONPATH),:$(PYTHONPATH))" $(PYTHON)
DOWNLOAD := -m pip download --quiet --disable-pip-version-check --constraint constraints.txt --dest .wheels \
	--only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
	--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64

.PHONY: demo quick test lint test-tpu gpu-wheels gpu gpu-tests gpu-benchmark gpu-site
# The benchmark needs the GPU to itself.
.NOTPARALLEL:

demo: .venv/installed-$(BACKEND)
	$(BIN)/python examples/demo.py --backend $(BACKEND)

quick: lint
	$(BIN)/python -m pytest -p tests.no_frameworks --quiet -r fE --numprocesses auto --maxprocesses 4 --dist worksteal

test: .venv/installed-dev .venv/transformers4/installed
	$(QUICK_COMPILES) $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# libtpu is loaded only where there is no network. Without `unshare`, the tests skip and say why.
test-tpu: .venv-tpu/installed
	offline=$$(for flags in -n -rn; do unshare $$flags true 2>/dev/null && echo unshare $$flags && break; done); \
	$$offline .venv-tpu/bin/pytest tests/jax_backend/test_tpu_compile.py

# Run where there is a network. With hatchling, the GPU machine builds crosstune from the sources that it has.
gpu-wheels:
	$(RM) -r .wheels
	$(PYTHON) $(DOWNLOAD) --no-deps $(GPU_PACKAGES)
	$(PYTHON) $(DOWNLOAD) hatchling

# These need no network, and add nothing to the machine's packages. ON_CPU=1 tries them where there is no GPU.
gpu: gpu-tests gpu-benchmark

gpu-tests: gpu-site
	CROSSTUNE_GPU_TESTS_ON_CPU=$(ON_CPU) $(GPU_PYTHON) -m pytest tests/gpu

gpu-benchmark: gpu-site
	$(GPU_PYTHON) benchmarks/gpu.py $(if $(ON_CPU),--tiny)

gpu-site:
	@test -d .wheels || { echo 'Run `make gpu-wheels` where there is a network, and bring .wheels here.' >&2; exit 1; }
	$(RM) -r build/gpu-site
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-cache-dir --no-index --find-links .wheels \
		--no-deps --target build/gpu-site $(GPU_PACKAGES) . $(PLUGINS:%=./%)

.venv/installed-dev: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[dev]" $(PLUGINS:%=--editable %)
	touch $@

.venv/installed-%: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	touch $@

# The older transformers that outputs must open in. One test puts it on the path of a subprocess.
.venv/transformers4/installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(@D) \
		transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
	touch $@

.venv-tpu/installed: $(REQUIREMENTS) | .venv-tpu/bin/python
	.venv-tpu/bin/python $(INSTALL) --editable ".[tpu]" pytest hypothesis
	touch $@

.PRECIOUS: %/bin/python
%/bin/python:
	$(PYTHON) -m venv $*
