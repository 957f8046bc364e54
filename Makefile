# Each target sets up what it needs in .venv. Only Python 3.11+ and make are required.
PYTHON ?= python3
ENGINES ?= $(or $(TRILEMMA_ENGINES),$(HOME)/.cache/trilemma/engines)
BIN := .venv/bin
PYTEST = TRILEMMA_ENGINES="$(ENGINES)" OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest

.PHONY: demo assistant test lint docs engines vllm study-techniques study-reference

demo: .venv/base-installed
	$(BIN)/trilemma demo

# An assistant over these docs. With UPSTREAM=URL MODEL=NAME it uses your server, and else a tiny model, which needs micromamba.
assistant: .venv/pipeline-installed
	$(if $(UPSTREAM),,$(BIN)/python scripts/install_engines.py "$(ENGINES)" ollama)
	$(BIN)/python examples/assistant/start.py $(if $(UPSTREAM),--upstream "$(UPSTREAM)" --model "$(MODEL)",--engines "$(ENGINES)")

# ALL=1 adds the slow tests, which need micromamba, chromium, iproute2 and root.
test: .venv/dev-installed $(if $(ALL),engines vllm)
	$(PYTEST) -n 3 --dist loadfile --no-loadscope-reorder $(if $(ALL),--all)
	$(if $(ALL),$(PYTEST) --all -m alone)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the reference pages for flags, settings and JSON from the code.
docs: .venv/dev-installed
	$(BIN)/python -m scripts.generate_reference

# Real model servers and Valkey. This one also needs micromamba.
engines: .venv/dev-installed
	$(BIN)/python scripts/install_engines.py "$(ENGINES)"

# vLLM's official wheel, for the test bed in tests/vllm_bed. It needs Linux, and no GPU.
vllm: .venv/dev-installed
	$(BIN)/python scripts/install_vllm.py "$(ENGINES)"

# Each writes its page in docs/ again, and its reports under runs/. They want a quiet machine.
study-techniques: engines
	TRILEMMA_ENGINES="$(ENGINES)" $(BIN)/python -m studies.techniques

study-reference: .venv/pipeline-installed
	$(BIN)/python -m studies.reference

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/base-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/pipeline-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[pipeline]'
	@touch $@ .venv/base-installed

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/base-installed .venv/pipeline-installed
