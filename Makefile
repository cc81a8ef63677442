PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test docs proofs bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each target installs only what it needs: the library alone, or with one extra.
.venv/ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/ready-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ .venv/ready

demo: .venv/ready
	$(BIN)/relflow demo

test: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet
	$(BIN)/zensical build --strict

docs: .venv/ready-docs
	$(BIN)/zensical serve

proofs: .venv/ready
	$(BIN)/python -m proofs

# PEER is a Python that has relflow 0.4.0, or a checkout of another release. TASKS are task directories.
bench: .venv/ready
	$(BIN)/python benchmarks/speed.py $(if $(PEER),--peer $(PEER)) $(TASKS)
