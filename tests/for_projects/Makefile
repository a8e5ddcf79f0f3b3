PYTHON ?= python3
CONFIG ?= config.json
BIN := .venv/bin

.PHONY: train test lint

train: .venv/installed
	$(BIN)/python train.py -c $(CONFIG)

test: .venv/installed
	$(BIN)/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt ".[all]"
	touch $@
