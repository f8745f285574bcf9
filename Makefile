PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu lint install

demo: install
	$(BIN)/monge-dist demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadgroup

# Needs no network, and uses $(PYTHON) as it is.
gpu:
	$(PYTHON) -m pytest -m gpu
	$(PYTHON) -m benchmarks.throughput --json

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
