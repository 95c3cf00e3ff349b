# Every target sets up what it needs: a virtual environment, the dependencies and the extension.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
RUN := $(VENV)/bin/python
CSRC := $(wildcard csrc/*)

.PHONY: build demo test test-slow conformance bench lint format clean

build: $(VENV)/.built

$(VENV)/.installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet -r $<
	touch $@

$(VENV)/.built: $(VENV)/.installed $(CSRC) setup.py pyproject.toml
	$(RUN) -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

demo: build
	$(RUN) examples/digits.py

test: build
	$(RUN) -m pytest -q -n auto

test-slow: build
	$(RUN) -m pytest -q -m slow

conformance: export CONFORMANCE_LOG ?= build/conformance.jsonl
conformance: export CONFORMANCE_DTYPES ?= all
conformance: export CONFORMANCE_SAMPLES ?= all
conformance: build
	mkdir -p build
	$(RUN) -m pytest -q tests/conformance || test $$? = 1 -o $$? = 5  # The report names failures.
	PYTHONPATH=tests $(RUN) -m conformance.report $(CONFORMANCE_LOG) docs/coverage.md
bench: build
	-$(RUN) benchmarks/overhead.py
	-$(RUN) benchmarks/single_ops.py
	$(RUN) benchmarks/steps.py $(BENCH)

lint: build
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CSRC)

format: $(VENV)/.installed
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .
	$(VENV)/bin/clang-format -i $(CSRC)

clean:
	rm -rf $(VENV) build dist *.egg-info torch_xlite/*.so torch_xlite/_built_with.txt
