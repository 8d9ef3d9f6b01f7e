PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-full lint budgets cpu-report gpu-report

demo: $(VENV)/installed
	$(BIN)/layered-mm demo

test: $(VENV)/installed
	$(PYTEST)

test-full: $(VENV)/installed
	$(PYTEST) -m ""

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

budgets: $(VENV)/installed
	$(BIN)/python -m benchmarks.budgets $(ARGS)

cpu-report: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[cpu-report]" $(PINS)
	$(BIN)/python -m benchmarks.cpu.report $(ARGS)

gpu-report: $(VENV)/installed
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

# PINS narrows the versions, as in PINS=torch==2.11.0.
$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
