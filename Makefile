# Needs only make and Python 3.11 or later. Everything is installed into .venv.

VENV ?= .venv
PYTEST_ARGS ?=
NODE_TEST_ARGS ?=
# A file stays on one worker, so that its servers start once.
WORKERS ?= --numprocesses auto --maxprocesses 4 --dist loadfile
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$name && break; done)

BIN := $(VENV)/bin
LOWEST := build/lowest
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE
# Kernels that the tests build are kept for the next run, apart from your own cache.
export CLINFER_TEST_CACHE ?= $(abspath build/test-cache)
# The tests find AMD's device library and Intel's compiler here, if they aren't installed.
VENDOR := build/vendor
export CLINFER_VENDOR_COMPILERS ?= $(abspath $(VENDOR))

.PHONY: help demo vendor-compilers test test-ray conformance test-torch test-lowest test-all lint format clean

help:
	@echo "make demo         rank sentences against a question with MiniLM, on the best device"
	@echo "make test         lint, then run the tests"
	@echo "make test-ray     test serving on two Ray nodes; needs unshare and ip"
	@echo "make conformance  run ONNX's node tests, and compare with the list of known outcomes"
	@echo "make test-torch   install PyTorch, and test its back end on small modules"
	@echo "make test-lowest  run some tests with the oldest libraries that pyproject.toml allows"
	@echo "make test-all     test and test-ray, with the slow tests, which download PyTorch and real models"
	@echo "make vendor-compilers  unpack AMD's device library and Intel's ocloc; needs apt and micromamba"
	@echo "make lint         ruff, mypy and the import rules"
	@echo "make format       format the code"
	@echo "make clean        remove the environment and the tests' cache"

demo: $(VENV)/has-demo
	@$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -m "not slow" $(WORKERS) $(PYTEST_ARGS)

# Ray opens ports of its own, so it gets a network that has only loopback.
RAY_TESTS = CLINFER_TEST_RAY=1 unshare -rn sh -c 'ip link set lo up && exec "$$@"' sh \
	$(BIN)/python -m pytest tests/serving/test_cluster.py $(PYTEST_ARGS)

test-ray: $(VENV)/has-tests
	$(RAY_TESTS) -m "not slow"

NODE_TESTS := $(BIN)/python -m benchmarks.conformance --check --device cpu --jobs 2

conformance: export CLINFER_CACHE_DIR := $(CLINFER_TEST_CACHE)
conformance: $(VENV)/has-tests
	$(NODE_TESTS) $(NODE_TEST_ARGS)
	$(NODE_TESTS) --record generic-gpu --sample 40

test-torch: $(VENV)/has-torch
	$(BIN)/python -m pytest tests/pytorch/test_pytorch.py -k "weights or evaluation_mode" $(PYTEST_ARGS)

# Between them these use every library. Operators are compared with ONNX Runtime, which `verify` trusts.
LOWEST_TESTS := tests/cli/test_commands.py tests/test_files.py tests/models/test_sources.py tests/compiler/graph/test_load.py tests/generation \
	tests/serving/test_protocol.py tests/vision/frames tests/vision/sources/test_sources.py \
	tests/assess/advice/test_inputs.py \
	$(foreach name,arithmetic microsoft quantisation resize views windows,tests/compiler/ops/test_$(name).py)
# The last two need newer libraries to set up: to write a mirrored video, and to go offline within a process.
NOT_LOWEST := test_paging or fp32 or fp16 or portable or mirrored or without_the_hub

test-lowest: $(LOWEST)/has-tests
	$(LOWEST)/bin/python -m pytest -m "not slow" -k "not ($(NOT_LOWEST))" $(WORKERS) $(LOWEST_TESTS) $(PYTEST_ARGS)

# One at a time, since some of the slow tests measure.
test-all: lint $(VENV)/has-slow-tests
	$(BIN)/python -m pytest $(PYTEST_ARGS)
	$(RAY_TESTS)

vendor-compilers: $(VENDOR)/has-compilers

# Intel's package is only unpacked, so that no driver is registered. Debian's ROCm is too old for RDNA3.
$(VENDOR)/has-compilers:
	@command -v micromamba >/dev/null || { echo "ROCm's device library comes from conda-forge. Install micromamba."; exit 1; }
	rm -rf $(VENDOR) && mkdir -p $(VENDOR)
	cd $(VENDOR) && apt-get download -qq intel-opencl-icd && dpkg -x intel-opencl-icd_*.deb intel && rm *.deb
	micromamba create -qy -p "$(abspath $(VENDOR))/rocm" -c conda-forge --no-deps rocm-device-libs=6.4.3
	@touch $@

lint: $(VENV)/has-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-tests
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) build dist

# Debian's Python can't put pip in an environment without python3-venv, but its own pip can.
$(VENV)/has-pip:
	@test -n "$(PYTHON)" || { echo "No Python 3.11 or later was found. Name one: make PYTHON=/path/to/python"; exit 1; }
	@$(PYTHON) -m venv $(VENV) >/dev/null 2>&1 \
		|| { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; } \
		|| { echo "This Python lacks venv and pip. On Debian and Ubuntu: sudo apt install python3-venv"; exit 1; }
	@touch $@

$(VENV)/has-demo: pyproject.toml $(VENV)/has-pip
	@echo "Installing clinfer and a CPU runtime into $(VENV). This takes a minute or two."
	@$(INSTALL) --editable ".[cpu,hub]"
	@touch $@

# tritonclient caps protobuf and ml_dtypes below versions that it works with, so its own needs are listed apart.
$(VENV)/has-tests: pyproject.toml tests/requirements.txt $(VENV)/has-pip
	@echo "Installing clinfer, its extras and the test tools into $(VENV). This takes a few minutes."
	@$(INSTALL) --no-compile --editable ".[all]" --requirement tests/requirements.txt
	@$(INSTALL) --no-deps tritonclient
	@touch $@

$(VENV)/has-slow-tests: $(VENV)/has-tests
	$(INSTALL) --editable ".[all,torch]" timm transformers
	@touch $@

$(VENV)/has-torch: $(VENV)/has-tests
	@$(INSTALL) --no-compile --editable ".[torch]" torch==2.13.0
	@touch $@

# Ray would lift the server's libraries above their bounds, and an old PyTorch is a download of gigabytes.
# A newer tritonclient needs a newer grpcio.
$(LOWEST)/has-tests: pyproject.toml $(VENV)/has-pip
	@$(INSTALL) uv
	@$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	@$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable ".[cpu,hub,onnxruntime,vision,serve,assess,tflite]"
	@$(BIN)/uv pip freeze --quiet --python $(LOWEST) --exclude-editable > $(LOWEST)/versions.txt
	@$(BIN)/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/versions.txt \
		pytest pytest-xdist trustme geventhttpclient python-rapidjson opencv-python-headless
	@$(BIN)/uv pip install --quiet --python $(LOWEST) --no-deps tritonclient==2.41.1
	@touch $@
