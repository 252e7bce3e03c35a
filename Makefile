# Every target does its own set-up: system packages, the Python environment and the build.

VENV ?= .venv
OLDEST_VENV ?= build/oldest/venv
GPU_PYTHON ?= 3.12
WHEEL_PYTHON ?= python3.12
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Each process of pytest keeps its own ranks alive, which takes gigabytes.
TEST_JOBS ?= 2

BIN := $(abspath $(VENV))/bin
PYTHON := $(BIN)/python
CPP_FILES = $(shell find include src bindings tests examples benchmarks \
	-name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

BUILD_PACKAGES := g++ cmake ninja-build ccache libhwy-dev libxxhash-dev nlohmann-json3-dev
TEST_PACKAGES := $(BUILD_PACKAGES) libopenmpi-dev openmpi-bin libgtest-dev libgmock-dev
CLANG_PACKAGES := clang libclang-rt-dev libomp-dev

export PATH := $(BIN):$(PATH)
export CMAKE_GENERATOR ?= Ninja
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
# Through the cache, the Python package and the C++ tests share one compilation of the core. For
# that they must call the compiler by one name, and their defaults differ.
export CXX := $(CXX)
export CCACHE_BASEDIR ?= $(CURDIR)
USE_CCACHE = $(if $(shell command -v ccache),CMAKE_CXX_COMPILER_LAUNCHER=ccache)

CONFIGURE = $(USE_CCACHE) cmake -S . --log-level=WARNING -DSHARDWISE_TESTS=ON
PYTEST = $(PYTHON) -m pytest --numprocesses $(TEST_JOBS) --dist worksteal
GPU_CHECK = $(USE_CCACHE) $(PYTHON) scripts/gpu/check.py
CTEST = ctest --parallel $(JOBS) --output-on-failure --no-tests=error

# Under the sanitizers these take minutes, on code that the cases of LAMB, LARS, Lion and Lookahead
# run too.
REPEATS = MatchesInEachDtype|^Rules/SameBits|(InMixedDtypesEverywhere|AtEveryStageAndOffload)/[^l]

# $(call install,EXTRA): an editable install, with that extra's dependencies.
install = $(USE_CCACHE) scripts/install-editable.sh $(PYTHON) $(1)
# $(call oldest,PACKAGE): a constraint that holds it to the first release that pyproject.toml allows.
oldest = $(1)==$(firstword $(shell sed -n 's/.*"$(1)>=\([0-9.]*\).*/\1/p' pyproject.toml)).*
# $(call quick_tests,FOLDER): a command that prints the quick tests of all that is in FOLDER.
quick_tests = awk '/^$(1)/ { print $$2 }' tests/quick.txt

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help demo test test-full test-quick test-cpp test-sanitized test-python test-sequences \
	test-deepspeed test-threads test-cross test-oldest test-gpu gpu-bundle wheel test-wheel lint lint-python lint-cpp \
	format hooks docs bench bench-compression bench-stages bench-large-batch bench-disk bench-gpu \
	bench-disk-weights bench-custom bench-schedule soak sweep fuzz clean gpu build-tools test-tools \
	lint-tools environment build-sanitized

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-18s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo "  VENV=DIR    use this venv or conda environment (default: .venv, made if missing)"
	@echo "  FULL=1      run the slow Python tests too, and every combination of parameters"
	@echo "  TEST_JOBS=N run pytest in this many processes; 0 is for a debugger (default: 2)"
	@echo "  ARGS='...'  options for the program behind demo, test-python, bench, sweep or fuzz"

demo: build-tools environment ## Train a small GPT on 2 ranks with sharded LAMB
	@$(call install)
	$(PYTHON) -m shardwise demo $(ARGS)

test: test-cpp test-python test-sanitized ## Run all three test suites

test-full: ## Run them with the slow Python tests too, and every combination of parameters
	$(MAKE) test FULL=1

test-quick: test-tools environment ## Run a few tests of every source folder: those in tests/quick.txt
	$(CONFIGURE) -B build/release -DCMAKE_BUILD_TYPE=Release
	cmake --build build/release
	$(CTEST) --test-dir build/release --tests-regex "$$($(call quick_tests,src) | paste -sd '|')"
	@$(call install,test)
	$(PYTHON) -m pytest $$($(call quick_tests,python)) $(ARGS)

test-cpp: test-tools ## Run the C++ tests
	$(CONFIGURE) -B build/release -DCMAKE_BUILD_TYPE=Release
	cmake --build build/release
	$(CTEST) --test-dir build/release

# The lock lets CI build this beside the tests that come before it.
build-sanitized: test-tools
	@mkdir -p build/sanitized
	flock build/sanitized sh -c "$(CONFIGURE) -B build/sanitized -DSHARDWISE_CUDA=OFF \
		-DSHARDWISE_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=Debug \
		-DCMAKE_CXX_FLAGS_DEBUG='-Og -g1 -D_GLIBCXX_ASSERTIONS' && cmake --build build/sanitized"

test-sanitized: build-sanitized ## Run the C++ tests under AddressSanitizer and UBSan
	$(CTEST) --test-dir build/sanitized --exclude-regex '$(REPEATS)'

test-python: build-tools environment ## Run the Python tests
	@$(call install,test)
	$(PYTEST) $(if $(filter 1,$(FULL)),,--short) $(ARGS)

test-sequences: export SHARDWISE_SEQUENCES ?= 2000
test-sequences: build-tools environment ## Compare many random sequences of calls with plain PyTorch
	@$(call install,test)
	$(PYTHON) -m pytest -s tests/python/test_sequences.py $(ARGS)

test-deepspeed: build-tools environment ## Compare with the real DeepSpeed and the stock Trainer
	@$(call install,test-deepspeed)
	$(PYTHON) -m pytest tests/deepspeed $(ARGS)

# With Clang, since only its OpenMP runtime can tell the sanitizer of its barriers.
test-threads: export TSAN_OPTIONS := ignore_noninstrumented_modules=1 $(TSAN_OPTIONS)
test-threads: test-tools ## Run the C++ tests under ThreadSanitizer
	@scripts/require-packages.sh $(CLANG_PACKAGES)
	$(CONFIGURE) -B build/threads -DCMAKE_CXX_COMPILER=clang++ -DSHARDWISE_SANITIZE=thread \
		-DSHARDWISE_CUDA=OFF -DSHARDWISE_MPI=OFF -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-O1 -g1'
	cmake --build build/threads
	$(CTEST) --test-dir build/threads

test-cross: ## Run the kernel tests for the other CPU architecture under qemu
	tests/cross/run.sh $(ARGS)

# The constraints also keep the test's other packages from upgrading these.
test-oldest: ## Run the Python tests on the oldest supported PyTorch and Transformers, in OLDEST_VENV
	@mkdir -p build/oldest
	@printf '%s\n' $(foreach name,torch transformers,'$(call oldest,$(name))') \
		>build/oldest/constraints.txt
	PIP_CONSTRAINT=$(CURDIR)/build/oldest/constraints.txt SKBUILD_BUILD_DIR=build/python-oldest \
		$(MAKE) test-python VENV=$(OLDEST_VENV)

test-gpu: export SHARDWISE_CUDA := ON
test-gpu: gpu build-tools environment ## Run the tests on a GPU; SANITIZER=1 adds compute-sanitizer
	@scripts/require-packages.sh libgtest-dev libgmock-dev
	@$(call install,test)
	$(GPU_CHECK) test $(if $(SANITIZER),--sanitizer) $(ARGS)

gpu-bundle: environment ## Pack test-gpu and bench-gpu into dist/, for a machine without a network
	@scripts/require-packages.sh git xz-utils
	scripts/gpu/pack.sh $(PYTHON) $(GPU_PYTHON)

wheel: ## Build an sdist and a portable wheel into dist/; needs micromamba, mamba or conda
	python3 scripts/build_wheel.py $(ARGS)

test-wheel: ## Install dist/'s wheel beside the oldest and the newest PyTorch, and run the demo
	scripts/test-install.sh $(WHEEL_PYTHON) '$(call oldest,torch)' dist/*-abi3-*.whl
	scripts/test-install.sh $(WHEEL_PYTHON) torch dist/*-abi3-*.whl

lint: lint-python lint-cpp ## Check format, lints and types

lint-python: build-tools environment
	@$(call install,lint)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	cp build/python/bindings/_core.pyi python/shardwise/
	$(PYTHON) -m mypy

lint-cpp: lint-tools
	@clang-format --dry-run --Werror $(CPP_FILES)
	@$(PYTHON) scripts/tidy.py --build build/lint --jobs $(JOBS) $(filter %.cpp,$(CPP_FILES))

lint-tools: test-tools environment
	@scripts/require-packages.sh clang-format clang-tidy libomp-dev
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check nanobind
	$(CONFIGURE) -B build/lint -DSHARDWISE_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON) \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON

format: environment ## Format all code, and apply ruff's fixes
	@scripts/require-packages.sh clang-format
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check ruff
	@clang-format -i $(CPP_FILES)
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .

hooks: environment ## Have git run ruff and clang-format on each commit
	@scripts/require-packages.sh git clang-format
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check pre-commit ruff
	$(PYTHON) -m pre_commit install

docs: build-tools environment ## Build the manual into build/site; any warning is an error
	@$(call install,docs)
	$(PYTHON) -m mkdocs build --strict

bench: build-tools environment ## Measure speed and memory next to torch, timm and DeepSpeed
	@scripts/require-packages.sh iproute2
	@$(call install,bench)
	$(PYTHON) -m benchmarks $(ARGS)

bench-compression: build-tools environment ## Measure the compressed optimizers (needs root)
	@scripts/require-packages.sh iproute2
	@$(call install,bench)
	$(PYTHON) -m benchmarks.compression $(ARGS)

bench-stages: build-tools environment ## Measure stage 3 and pipelines
	@$(call install,bench)
	$(PYTHON) -m benchmarks.study stages

bench-large-batch: build-tools environment ## Compare the optimizers at large batch sizes
	@$(call install,bench)
	$(PYTHON) -m benchmarks.study large_batch

soak: build-tools environment ## Train for long, and watch for leaks and drift
	@$(call install,bench)
	$(PYTHON) -m benchmarks.study soak

bench-disk: build-tools environment ## Measure offload to disk against the disk's own rate
	@$(call install)
	$(PYTHON) -m benchmarks.disk $(ARGS)

bench-disk-weights: build-tools environment ## Measure stage 3 with its weights on disk
	@$(call install)
	$(PYTHON) -m benchmarks.disk_weights $(ARGS)

bench-custom: build-tools environment ## Measure a custom optimizer: ARGS=disk, overlap or owners
	@scripts/require-packages.sh iproute2
	@$(call install,sweep)
	$(PYTHON) -m benchmarks.custom $(ARGS)

bench-gpu: export SHARDWISE_CUDA := ON
bench-gpu: gpu build-tools environment ## Measure the kernels and training steps on a GPU
	@$(call install)
	$(GPU_CHECK) bench $(ARGS)

bench-schedule: test-tools ## Count a step's collectives for large models, and predict its time
	$(CONFIGURE) -B build/release -DCMAKE_BUILD_TYPE=Release
	cmake --build build/release --target bench_schedule
	build/release/benchmarks/schedule/bench_schedule $(ARGS)

sweep: build-tools environment ## Shard every optimizer of torch, timm and pytorch-optimizer
	@$(call install,sweep)
	$(PYTHON) -m benchmarks.sweep $(ARGS)

fuzz: build-tools ## Run the fuzzers
	@scripts/require-packages.sh $(CLANG_PACKAGES)
	tests/fuzz/run.sh $(ARGS)

clean: ## Remove builds and caches, but not the Python environment
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache python/shardwise/_core.*
	find benchmarks examples python scripts tests -name __pycache__ -prune -exec rm -r {} +

gpu:
	@nvidia-smi --list-gpus 2>/dev/null || { echo "This needs a GPU, and nvidia-smi finds none" >&2; exit 1; }

build-tools:
	@scripts/require-packages.sh $(BUILD_PACKAGES)

test-tools:
	@scripts/require-packages.sh $(TEST_PACKAGES)

environment:
	@scripts/require-environment.sh $(VENV)
