# Each target sets up what it needs in .venv. Only Python 3.11+ and make are required.
PYTHON ?= python3
ENGINES ?= $(or $(TRILEMMA_ENGINES),$(HOME)/.cache/trilemma/engines)
BIN := .venv/bin

.PHONY: demo test lint engines

demo: .venv/base-installed
	$(BIN)/trilemma demo

test: .venv/dev-installed
	$(BIN)/pytest

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Real model servers for `make test`. This one also needs micromamba.
engines: .venv/dev-installed
	$(BIN)/python scripts/install_engines.py "$(ENGINES)"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/base-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/base-installed
