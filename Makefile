PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: demo test test-slow test-full test-slurm test-install lint bench-setup

demo: $(VENV)/.installed
	$(BIN)/sslrun train
	@echo "Open TensorBoard with: $(BIN)/tensorboard --logdir runs"

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow and not full"

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m "slow and not full"

test-full: $(VENV)/.installed-test
	$(PYTEST) -m ""

test-slurm: $(VENV)/.installed-test
	$(BIN)/python -m tools.slurm_cluster $(BIN)/pytest tests/slurm

test-install: $(VENV)/.installed-test
	tools/check_install.sh $(BIN)/python

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers get an environment of their own, with the same torch.
bench-setup: $(VENV)/.installed-bench
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --requirement tools/benchmarks/peers/requirements.txt \
		$$($(BIN)/python -m pip freeze | grep -E '^torch(vision)?==')

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@
