# Every target sets up what it needs: a virtual environment, the dependencies and the extension.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
RUN := $(VENV)/bin/python
ANY_BACKEND := tests/conformance/test_ops.py tests/test_random_computations.py \
	tests/test_random_programs.py tests/test_rounding.py
PORTABLE := XLITE_BACKEND=portable $(RUN) -m pytest -q -n auto $(ANY_BACKEND)
CSRC := $(wildcard csrc/*)

.PHONY: build demo test test-portable test-slow test-sanitized conformance bench bench-jobs
.PHONY: test-gpu-compile test-gpu bench-gpu lint format clean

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
	CONFORMANCE_ONE_IN=12 $(PORTABLE)

test-portable: build
	$(PORTABLE)

$(VENV)/.libraries: $(VENV)/.installed benchmarks/requirements.txt
	$(RUN) -m pip install --quiet -r requirements-dev.txt -r benchmarks/requirements.txt
	touch $@

test-slow: build $(VENV)/.libraries
	$(RUN) -m pytest -q -m slow

# JAX's CUDA plugin, apart from the environment, so that the other targets stay on the CPU.
CUDA := build/cuda
$(CUDA)/.installed: $(VENV)/.installed
	$(RUN) -m pip install --quiet --no-compile --upgrade --target $(CUDA) \
		"jax-cuda12-plugin[with-cuda]==$$($(RUN) -c 'import jaxlib; print(jaxlib.__version__)')"
	touch $@

test-gpu-compile: build $(CUDA)/.installed
	PYTHONPATH=$(CUDA) JAX_PLATFORMS=cpu $(RUN) -m pytest -q -n auto tests/gpu/test_compile.py

test-gpu: build $(CUDA)/.installed
	PYTHONPATH=$(CUDA) JAX_PLATFORMS=cuda,cpu $(RUN) -m pytest -q tests/gpu/test_device.py $(ANY_BACKEND)

# The peers need a build of torch for CUDA.
bench-gpu: build $(CUDA)/.installed
	PYTHONPATH=$(CUDA) JAX_PLATFORMS=cuda,cpu $(RUN) benchmarks/steps.py --peer-device cuda --peers tuned inductor $(BENCH)

# The core's tests, on a second build of the extension under ASan and UBSan.
SANITIZED := build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_TESTS ?= $(patsubst %,tests/test_%.py,tape errors tensors views device_api threads tiers)
test-sanitized: $(VENV)/.installed
	XLITE_BUILD_FLAGS="-O0 -g1 $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(RUN) setup.py --quiet build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		PYTHONSAFEPATH=1 PYTHONPATH=$(abspath $(SANITIZED))/lib \
		$(RUN) -m pytest -q --capture=sys -o pythonpath=tests $(SANITIZED_TESTS)

conformance: export CONFORMANCE_LOG ?= build/conformance.jsonl
conformance: export CONFORMANCE_DTYPES ?= all
conformance: export CONFORMANCE_SAMPLES ?= all
conformance: build
	mkdir -p build
	$(RUN) -m pytest -q -n auto --max-worker-restart 0 tests/conformance \
		|| test $$? = 1 -o $$? = 5  # The report names failures.
	PYTHONPATH=tests $(RUN) -m conformance.report $(CONFORMANCE_LOG) docs/coverage.md

bench: build
	-$(RUN) benchmarks/overhead.py
	-$(RUN) benchmarks/single_ops.py
	$(RUN) benchmarks/steps.py $(BENCH)

bench-jobs: build $(VENV)/.libraries
	-$(RUN) benchmarks/scaling.py
	$(RUN) benchmarks/jobs.py $(BENCH)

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
