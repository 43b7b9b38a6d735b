PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet
TESTED := $(INSTALL) --constraint constraints.txt
# The interpreter for `make gpu`. Name another that has a CUDA build of torch, fedlpl's needs and pytest.
GPU_PYTHON ?= $(BIN)/python
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
# Recording is also tested alone, beside an old release of Flower and a middle one.
FLOWERS := $(foreach version,1.0.0 1.13.1,build/flower-$(version)/installed)

.PHONY: run test test-quick gate gpu lint

run: .venv/installed
	$(BIN)/python -m fedlpl.simulate --clients 10

test: lint $(FLOWERS)
	$(PYTEST)

test-quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

# For example: make gate GATE="whole-run sums --processes 4"
gate: .venv/installed
	$(BIN)/python experiments/gate/run.py $(GATE)

gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed-dev)
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU")'
	PYTHONPATH=$(CURDIR) $(GPU_PYTHON) -m pytest -m gpu
	PYTHONPATH=$(CURDIR) $(GPU_PYTHON) experiments/speed/numeric_core.py cuda
	PYTHONPATH=$(CURDIR) $(GPU_PYTHON) experiments/speed/gpu.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

# torch goes first and alone, so that nothing else chooses its build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(TESTED) $$(grep '^torch==' constraints.txt) && $(TESTED) --editable . || { \
	  echo "note: the tested releases cannot all be installed here, so pip chooses others"; \
	  $(INSTALL) --editable .; }
	touch $@

.venv/installed-dev: .venv/installed
	$(TESTED) --editable '.[dev]' || $(INSTALL) --editable '.[dev]'
	touch $@

build/flower-%/installed: $(wildcard fedlpl_record/*.py) fedlpl_record/pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet ./fedlpl_record flwr==$*
	touch $@
