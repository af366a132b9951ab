# Every target but `gpu` sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -name '*.h' -o -name '*.cpp')

.PHONY: demo test lint docs bench chart dowhy dowhy-bench gpu sanitize arm wheel cross clean

demo: $(VENV)/.built
	$(BIN)/python examples/demo.py

# Tests run their own threads, which must not spin while another worker needs the core. Files go in their own order,
# as sorting them by their number of tests leaves the slowest for last.
test: lint docs $(VENV)/.built
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# The manual, in build/site.
docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# All groups, or some: make bench ARGS="distances kernels"
# Beside another build of pairkit, with no peers: make bench ARGS="--against FOLDER"
bench: $(VENV)/.bench $(VENV)/.built
	. $(BIN)/activate && python -m benchmarks $(ARGS)

chart: $(VENV)/.bench $(VENV)/.built
	$(BIN)/python -m benchmarks.chart

# DoWhy needs an older SciPy, so it has an environment of its own, which finds all other packages in VENV.
DOWHY := build/dowhy
dowhy: $(DOWHY)/.installed $(VENV)/.built
	$(DOWHY)/bin/python -c "import dowhy.causal_prediction.algorithms.cacm"
	$(DOWHY)/bin/python -m pytest -q tests/kernels/test_cacm_in_dowhy.py $(ARGS)

dowhy-bench: $(DOWHY)/.installed $(VENV)/.built
	$(DOWHY)/bin/python -m benchmarks cacm $(ARGS)

# For a machine with a CUDA device. It needs no network, so PYTHON must have what docs/gpu.md lists.
GPU_TESTS := $(wildcard tests/gpu/test_cuda*.py tests/gpu/test_triton*.py)
gpu: export PYTHONPATH := $(CURDIR)/build/gpu:$(PYTHONPATH)
gpu: export OMP_NUM_THREADS := 1
gpu: export TORCHINDUCTOR_COMPILE_THREADS := 1
gpu:
	$(PYTHON) -m pip install -q --no-index --no-build-isolation --no-deps --upgrade --target build/gpu .
	$(PYTHON) -m pytest -q -n logical --maxprocesses 16 --dist worksteal $(GPU_TESTS) $(ARGS)
	$(PYTHON) -m benchmarks.card > build/gpu.md
	cat build/gpu.md

# The tests that drive the native code hardest.
NATIVE_TESTS := $(addprefix tests/,distances/test_any_input.py distances/test_accuracy.py \
	distances/test_expanded_gradient.py neighbors/test_knn.py metrics/test_metric_values.py \
	kernels/test_kernel_reductions.py kernels/test_mmd_test.py packed/test_packed_lapack.py \
	distances/test_gradient_properties.py distances/test_condensed_gradients.py metrics/test_sklearn_metrics.py \
	sampling/test_sampling_skewed.py native/test_plans.py native/test_ownership.py \
	native/test_stacked.py engine/test_entry.py kernels/test_mmd.py \
	neighbors/test_methods.py neighbors/test_index.py neighbors/test_products.py metrics/test_bits.py \
	neighbors/test_radius.py neighbors/test_filters.py neighbors/test_sets.py clouds/test_farthest.py \
	ragged/test_ragged_kernels.py ragged/test_ragged_mmd.py kernels/test_hsic.py sampling/test_sampling_logits.py \
	kernels/test_kernel_products.py kernels/test_kernel_expressions.py)
# Emulation is slow, and its long double oracle slower still.
ARM_TESTS := $(addprefix tests/,distances/test_hard_distances.py distances/test_accuracy.py::test_euclidean_gradient \
	distances/test_accuracy.py::test_other_norms distances/test_accuracy.py::test_half_types \
	distances/test_expanded_gradient.py::test_measures_of_the_squared_distance \
	kernels/test_elementary.py kernels/test_kernel_hard_cases.py sampling/test_sampling_uniform.py \
	native/test_stacked.py::test_any_shape native/test_stacked.py::test_tiny_matrices_are_stacked \
	native/test_plans.py metrics/test_bits.py neighbors/test_methods.py::test_hard_data \
	neighbors/test_methods.py::test_digits_at_their_limits neighbors/test_methods.py::test_any_shape_dtype_and_stride \
	neighbors/test_methods.py::test_forcing_takes_effect_and_meets_the_oracle \
	neighbors/test_radius.py::test_hard_data neighbors/test_filters.py::test_any_shape clouds/test_farthest.py::test_hard_data)

sanitize:
	SKBUILD_CMAKE_BUILD_TYPE=None CXXFLAGS="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
		$(MAKE) VENV=build/sanitize build/sanitize/.dev build/sanitize/.built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 OMP_WAIT_POLICY=passive \
		build/sanitize/bin/pytest -q -s -k "not ([torch] or [torch- or -torch- or -torch])" $(or $(ARGS),$(NATIVE_TESTS))

arm: $(VENV)/.base
	. $(BIN)/activate && .ci/aarch64 $(or $(ARGS),$(ARM_TESTS))

# A manylinux wheel in dist/. From Python 3.12 it is for the stable ABI: make wheel PYTHON=python3.12
WHEEL := build/wheel
wheel:
	$(PYTHON) -m venv --clear $(WHEEL)
	$(WHEEL)/bin/pip install -q build auditwheel patchelf
	$(WHEEL)/bin/python -m build --outdir $(WHEEL)/dist
	. $(WHEEL)/bin/activate && auditwheel repair --wheel-dir dist $(WHEEL)/dist/*.whl

cross: $(VENV)/.base
	$(BIN)/pip install -q ziglang==0.17.1
	. $(BIN)/activate && .ci/cross osx-arm64 && .ci/cross win-64

clean:
	rm -rf $(VENV) build dist

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c requirements-dev.txt torch scikit-learn scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: requirements-%.txt $(VENV)/.base
	$(BIN)/pip install -q -r $<
	touch $@

PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
$(DOWHY)/.installed: requirements-dowhy.txt | $(VENV)/.dev
	$(BIN)/python -m venv --clear $(DOWHY)
	echo "import site; site.addsitedir('$$($(BIN)/python $(PACKAGES))')" > "$$($(DOWHY)/bin/python $(PACKAGES))/shared.pth"
	$(DOWHY)/bin/python -m pip install -q -r $<
	touch $@

$(VENV)/.built: $(VENV)/.base $(NATIVE) CMakeLists.txt pyproject.toml
	. $(BIN)/activate && SKBUILD_BUILD_DIR=$(VENV)/cmake SKBUILD_CMAKE_DEFINE=CMAKE_COMPILE_WARNING_AS_ERROR=ON \
		pip install --no-build-isolation --no-deps -e .
	touch $@
