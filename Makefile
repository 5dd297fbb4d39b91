PYTHON ?= python3
CASES ?= 2000
BIN := .venv/bin

.PHONY: demo test test-long lint

demo: .venv/.runtime
	$(BIN)/python examples/demo.py

# Tests start many processes. Under PYTHONDONTWRITEBYTECODE, each would compile dtopk again.
test: .venv/.dev
	$(BIN)/python -m compileall -q dtopk
	$(BIN)/python -m pytest -n 2 --dist worksteal

# The slow tests, and CASES fresh cases of each property test.
test-long: .venv/.dev
	DTOPK_TEST_CASES=$(CASES) $(BIN)/python -m pytest -n auto --dist worksteal -m 'slow or hypothesis'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# pip would compile on one core, and also the packages' own tests, which are nearly half of the work.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	-$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib
	touch $@
