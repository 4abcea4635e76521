PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# cuda12 or cuda13 after the driver's version, or nothing on a machine without a GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p' | awk '{print ($$1 >= 13 ? "cuda13" : "cuda12")}')
comma := ,
GPU_EXTRA := $(if $(CUDA),$(comma)$(CUDA))

.PHONY: demo test lint bench

demo: $(VENV)/examples.stamp
	$(BIN)/python examples/deblur.py

test: $(VENV)/test.stamp
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/test.stamp
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/examples.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[examples$(GPU_EXTRA)]"
	touch $@

$(VENV)/test.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q torch==2.13.0
	$(BIN)/python -m pip install -q -e ".[test$(GPU_EXTRA)$(if $(CUDA),$(comma)numba)]"
	touch $@
