PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-clients test-lowest lint lock

# Flags go in ARGS:  make serve ARGS="--model openai/whisper-small"
serve: .venv/.serve
	$(BIN)/keel serve $(ARGS)

# Two files at a time, on a thread each. With a GPU, one: some tests fill the card.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadfile $(ARGS)

# Other people's programs against a real Keel. Needs Node.js, and Chromium and nginx for the page.
test-clients: .venv/.clients .venv/node_modules
	$(BIN)/pytest tests/clients $(ARGS)

# The server's tests with each direct dependency at its lower bound. PyTorch, which is several GB,
# and the test tools come from .venv, whose pytest plugins may not match the older libraries.
LOWEST := .venv/lowest
LOWEST_TESTS ?= tests/server/audio tests/server/frontend tests/server/protocols \
	tests/server/transcription tests/server/test_settings.py tests/faults/test_access.py
test-lowest: .venv/.dev | $(BIN)/uv
	rm -rf $(LOWEST) $(LOWEST).txt
	$(BIN)/uv pip compile pyproject.toml --quiet --python $(BIN)/python --no-annotate \
		--resolution lowest-direct --output-file $(LOWEST).txt
	perl -ni -e 'print unless /^(cuda-|nvidia-(?!ml-py)|triton=|torch=)/' $(LOWEST).txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(LOWEST) -r $(LOWEST).txt
	OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/$(LOWEST) \
		$(BIN)/pytest $(LOWEST_TESTS) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Keeps the present pins where it can; ARGS=--upgrade renews them. Each build of PyTorch asks for
# its own GPU libraries, and the CPU build for none, so they are left out.
COMPILE := $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
	--no-annotate --custom-compile-command 'make lock'
lock: | $(BIN)/uv
	$(COMPILE) --output-file requirements.lock $(ARGS)
	$(COMPILE) --output-file requirements-dev.lock --extra dev --constraint requirements.lock $(ARGS)
	perl -ni -e 'print unless /^(cuda-|nvidia-(?!ml-py)|triton=)/' requirements*.lock

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install uv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --constraint requirements.lock -e .
	touch $@

.venv/.dev: pyproject.toml requirements-dev.lock | $(BIN)/pip
	$(BIN)/pip install --constraint requirements-dev.lock -e '.[dev]'
	touch $@

.venv/.clients: .venv/.dev
	$(BIN)/pip install -e '.[dev,clients]'
	touch $@

.venv/node_modules: | $(BIN)/pip
	npm install --prefix .venv --no-save --no-audit --no-fund openai@7 ws@8
