PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-full test-slurm test-install lint bench-setup

demo: $(VENV)/.installed
	$(BIN)/sslrun train
	@echo "Open TensorBoard with: $(BIN)/tensorboard --logdir runs"

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-full: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -m ""

test-slurm: $(VENV)/.installed-test
	$(BIN)/python -m tools.slurm_cluster $(BIN)/pytest tests/slurm

test-install: $(VENV)/.installed-test
	tools/check_install.sh $(BIN)/python

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench-setup: $(VENV)/.installed-bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@
