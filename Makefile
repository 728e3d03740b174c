PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard dlio/_native/*.pyx dlio/_native/*.pxd dlio/_native/*.h)

.PHONY: demo test lint bench

demo: $(VENV)/installed
	$(BIN)/dlio run demo

test: $(VENV)/installed-for-tests
	$(BIN)/pytest

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/cython-lint $(filter %.pyx %.pxd,$(BUILD_INPUTS))
	$(BIN)/lint-imports

bench: $(VENV)/installed-for-tests
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr,rounds --benchmark-sort=name

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-for-tests: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@ $(VENV)/installed
