# Each target does its own set-up, into .venv. Pass more arguments with ARGS="...".
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
PYTEST := "$(BIN)/pytest" -n auto

.PHONY: demo test test-all test-model lint bench pins

demo: .venv/.has-package  # The support desk, with no key. ARGS=--serve opens the console
	@"$(BIN)/sureloop" demo $(ARGS)

test: .venv/.has-dev  # Every test that needs nothing but Python
	$(PYTEST) $(ARGS)

test-all: .venv/.has-dev  # Also those that need Chromium, Node.js, PostgreSQL and Temporal
	scripts/with-node scripts/with-services $(PYTEST) -m "not model" $(ARGS)

test-model: .venv/.has-dev  # The support desk on a real local model
	scripts/local-model "$(BIN)/pytest" -m model -s $(ARGS)

lint: .venv/.has-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict src
	"$(BIN)/lint-imports" --no-cache

bench: .venv/.has-dev
	benchmarks/run $(ARGS)

pins:  # Pin new dependencies in constraints.txt. ARGS=--upgrade moves the others too.
	echo '-e .' | scripts/uv pip compile - --group dev --universal --quiet \
		--python-version 3.11 --no-emit-package sureloop --no-header --no-annotate \
		--output-file constraints.txt $(ARGS)

.venv/pyvenv.cfg:
	@scripts/uv venv --quiet --seed --allow-existing .venv

.venv/.has-package .venv/.has-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	@echo "Installing into .venv" >&2
	@scripts/uv pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt \
		--editable '.[console]' $(if $(findstring dev,$@),--group dev)
	@touch $@
