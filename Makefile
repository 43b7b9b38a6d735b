PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
# Recording is also tested alone, beside an old release of Flower and a middle one.
FLOWERS := $(foreach version,1.0.0 1.13.1,build/flower-$(version)/installed)

.PHONY: run test test-all test-quick lint

run: .venv/installed
	$(BIN)/python -m fedlpl.simulate --clients 10

test: lint $(FLOWERS)
	$(PYTEST)

test-all: test

test-quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

# torch goes first and alone, so that nothing else chooses its build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) $$(grep '^torch==' constraints.txt)
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

build/flower-%/installed: $(wildcard fedlpl_record/*.py) fedlpl_record/pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet ./fedlpl_record flwr==$*
	touch $@
