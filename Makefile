# Each target sets up what it needs in .venv. To use another interpreter: make PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet -c constraints-dev.txt
# The tests start thousands of helpers, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint bench

demo: .venv/.core
	$(BIN)/asyncload demo

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile

test-slow: .venv/.frameworks
	$(BIN)/pytest -m slow

lint: .venv/.frameworks
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks

.venv/.core: pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) -e .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) -e ".[dev]"
	touch $@

.venv/.frameworks: .venv/.dev
	$(PIP) -e ".[frameworks]"
	touch $@
