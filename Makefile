PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu
ARM := .venv-arm
PYTHONS := 3.12 3.13 3.14 3.14t
OTHERS := .venv-pythons

.PHONY: demo test test-arm test-pythons lint docs bench bench-bfloat16 bench-serving
.PHONY: bench-patterns bench-dropins bench-startup warm-kernels warm-bytecode

demo: .venv/installed
	$(BIN)/python -m portakern check --dtype float32

# Idle threads of OpenMP and OpenBLAS would spin on the other worker's core.
test: .venv/tools
	OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 \
		$(BIN)/python -m pytest --numprocesses auto --dist worksteal

# This runs while pip installs the tools, and so may fail. The tests compile the rest.
warm-kernels: .venv/installed
	-PORTAKERN_NUM_THREADS=1 $(BIN)/python -m portakern compile > /dev/null

# Or every test worker would compile the same modules at the same time.
warm-bytecode: .venv/tools
	$(BIN)/python -m compileall -q portakern backends benches
	-$(BIN)/python -m pytest --collect-only > /dev/null

test-arm: $(addprefix test-arm-,bfloat16 float32 float16 float64)

# QEMU shows LLVM the host's /proc/cpuinfo, so the CPU must be named.
test-arm-%: $(ARM)/installed
	NUMBA_CPU_NAME=neoverse-n1 PORTAKERN_BFLOAT16=on PYTHONPATH=backends \
		qemu-aarch64 -cpu max -L $(ARM)/aarch64-conda-linux-gnu/sysroot \
		$(ARM)/bin/python3.11 -m tests.backends.numba.arm $*

test-pythons: $(PYTHONS:%=test-python-%)

# On the free-threaded build, an import that brings the GIL back warns, and so fails.
test-python-%: $(OTHERS)/%/installed
	PYTHONPATH=backends $(OTHERS)/$*/bin/python -W error -m portakern check
	PYTHONPATH=backends $(OTHERS)/$*/bin/python -W error -m tests.backends.numba.pythons

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: .venv/tools
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build

bench: .venv/tools
	$(BIN)/python -m benches -s all --json docs/results/cpu.json
	$(BIN)/python -m benches.report

bench-bfloat16: .venv/tools
	$(BIN)/python -m benches -s bfloat16 --json docs/results/bfloat16/cpu.json
	$(BIN)/python -m benches.report docs/results/bfloat16/cpu.json

bench-serving: .venv/tools
	$(BIN)/python -m benches -s serving -s cache_memory -s model \
		--json docs/results/serving/cpu.json
	$(BIN)/python -m benches.report docs/results/serving/cpu.json

bench-patterns: .venv/tools
	$(BIN)/python -m benches -s patterns -s grid_memory --json docs/results/patterns/cpu.json
	$(BIN)/python -m benches.report docs/results/patterns/cpu.json

bench-dropins: .venv/tools
	$(BIN)/python -m benches -s dropin_calls -s dropin_models \
		--json docs/results/dropins/cpu.json
	$(BIN)/python -m benches.report docs/results/dropins/cpu.json

bench-startup: .venv/tools
	$(BIN)/python -m benches -s startup --json docs/results/startup/cpu.json
	$(BIN)/python -m benches.report docs/results/startup/cpu.json

$(ARM)/installed: .venv/installed
	micromamba create --quiet --yes --prefix $(abspath $(ARM)) --channel conda-forge \
		--platform linux-aarch64 python=3.11 "sysroot_linux-aarch64>=2.28"
	$(PIP) --target $(ARM)/lib/python3.11/site-packages --python-version 3.11 \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--only-binary :all: --upgrade numpy numba ml_dtypes array-api-compat pytest
	touch $@

.PRECIOUS: $(OTHERS)/%/installed
$(OTHERS)/%/installed: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge pip \
		$(if $(filter %t,$*),python-freethreading=$(*:t=),python=$* python-gil)
	$(@D)/bin/python -m pip install --quiet --only-binary :all: \
		numpy numba ml_dtypes array-api-compat pytest
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip
	$(PIP) --editable .
	touch $@

# PyTorch goes in first, or another package would pull in gigabytes of CUDA. Its CPU
# build is looked for where pip already looks, then in PyTorch's own index. macOS
# has no "+cpu" build, and needs none.
.venv/tools: .venv/installed $(wildcard tests/requirements/*.txt)
	$(PIP) "$(TORCH)+cpu" \
		|| $(PIP) "$(TORCH)+cpu" --index-url $(TORCH_CPU_INDEX) \
		|| $(PIP) "$(TORCH)"
	$(PIP) --editable ".[examples]" -r tests/requirements/base.txt -r tests/requirements/cuda.txt
	$(PIP) --no-deps -r tests/requirements/no-deps.txt
	touch $@
