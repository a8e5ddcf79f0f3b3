PYTHON ?= python3
CONFIG ?= config.json
BIN := .venv/bin

.PHONY: train test test-all lint gpu-check

train: .venv/installed
	$(BIN)/python train.py -c $(CONFIG)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m "not exhaustive"

test-all: .venv/installed-dev
	$(BIN)/python -m pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It installs nothing and needs no network, so it runs with the torch that you train with.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt .
	touch $@

.venv/installed-dev: $(wildcard */*/manifest.toml) pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt ".[all]"
	touch $@ .venv/installed
