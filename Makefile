PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu

.PHONY: demo test lint docs bench

demo: .venv/installed
	$(BIN)/python -m portakern check

test: .venv/tools
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal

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
