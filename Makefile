# Every target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -name '*.h' -o -name '*.cpp')

.PHONY: demo test lint bench chart sanitize arm clean

demo: $(VENV)/.built
	$(BIN)/python examples/demo.py

# Tests run their own threads, which must not spin while another worker needs the core.
test: lint $(VENV)/.built
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# All groups, or some: make bench ARGS="distances kernels"
bench: $(VENV)/.bench $(VENV)/.built
	. $(BIN)/activate && python -m benchmarks $(ARGS)

chart: $(VENV)/.bench $(VENV)/.built
	$(BIN)/python -m benchmarks.chart

# The tests that drive the native code hardest.
NATIVE_TESTS := tests/distances/test_any_input.py tests/distances/test_accuracy.py tests/neighbours/test_knn.py

sanitize:
	CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -g1" \
		$(MAKE) VENV=build/sanitize build/sanitize/.dev build/sanitize/.built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 build/sanitize/bin/pytest -q -s -k "not torch" $(or $(ARGS),$(NATIVE_TESTS))

arm: $(VENV)/.base
	. $(BIN)/activate && .ci/aarch64 $(or $(ARGS),$(NATIVE_TESTS))

clean:
	rm -rf $(VENV) build dist

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c requirements-dev.txt torch scikit-learn scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: requirements-%.txt $(VENV)/.base
	$(BIN)/pip install -q -r $<
	touch $@

$(VENV)/.built: $(VENV)/.base $(NATIVE) CMakeLists.txt pyproject.toml
	. $(BIN)/activate && SKBUILD_BUILD_DIR=$(VENV)/cmake SKBUILD_CMAKE_DEFINE=CMAKE_COMPILE_WARNING_AS_ERROR=ON \
		pip install --no-build-isolation --no-deps -e .
	touch $@
