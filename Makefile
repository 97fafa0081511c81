PYTHON ?= python3
BIN := .venv/bin
CHECK_VERSION := import sys; sys.version_info >= (3, 15) or \
	sys.exit("This needs Python 3.15, but %s is %d.%d. %s" % (sys.executable, *sys.version_info[:2], sys.argv[1]))

.PHONY: install demo test gpu

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	@test -x $(BIN)/python || { $(PYTHON) -c '$(CHECK_VERSION)' "Run make with PYTHON=python3.15." && $(PYTHON) -m venv .venv; }
	@$(BIN)/python -c '$(CHECK_VERSION)' "Delete .venv, and run make again."
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

gpu: install
	$(BIN)/python benchmarks/gpu.py
