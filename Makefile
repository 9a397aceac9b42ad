PYTHON ?= python3
ifeq ($(origin CXX),default)
CXX := c++
endif
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PROMPT ?= In two sentences, why is the sky blue?
JOBS ?= 2
# xdist would leave the files with the fewest tests for last, and those are among the longest.
BY_FILE := $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
IMAGE ?= localhost/shardwright:dev
CRD := crds/inferenceclusters.yaml
PACKAGE := pyproject.toml constraints.txt hatch_build.py $(wildcard worker/kernels/*.*) $(VENV)/.ggml
VULKAN := build/vulkan
# Debian 12's Mesa corrupts its heap on ggml's shaders, so one without Vulkan 1.4 is passed over.
LAVAPIPE := share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
MESA ?= $(firstword $(shell grep -ls '"api_version": "1.[4-9]' /usr/$(LAVAPIPE) /usr/share/vulkan/icd.d/lvp_icd.json) build/mesa/$(LAVAPIPE))

# Many images set this. `make install` compiles no bytecode ahead, so every test process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test test-quick test-slow test-simulation test-watching test-vulkan lint e2e image crd format clean
.DEFAULT_GOAL := run

install: $(VENV)/.all

run: $(VENV)/.runtime
	@$(BIN)/shardwright run examples/smollm2.yaml --prompt "$$PROMPT"
export PROMPT

# mypy uses one core, so the tests do not wait for it.
test: $(VENV)/.test
	@$(MAKE) --no-print-directory --jobs 2 lint test-quick

test-quick: $(VENV)/.test
	$(BY_FILE) -m "not slow"

test-slow: $(VENV)/.test
	$(BY_FILE) -m slow

# Twenty times as many random sequences of faults as `test` has.
test-simulation: $(VENV)/.test
	SIMULATED_RUNS=2000 $(BIN)/pytest --numprocesses $(JOBS) --maxschedchunk 1 tests/operator/policy/test_simulation.py

# The page, the metrics and the alerts. It needs chromium, promtool, helm, kubectl, etcd and kube-apiserver.
test-watching: $(VENV)/.watching
	$(BIN)/pytest tests/watching --override-ini addopts=

# The GPU path without a GPU: Mesa's software driver is the only one that Vulkan is shown.
test-vulkan: $(MESA) $(VULKAN)/libggml-vulkan.so $(VENV)/.test
	SHARDWRIGHT_GGML=$(abspath $(VULKAN)) SHARDWRIGHT_TEST_DEVICE=gpu GGML_VK_VISIBLE_DEVICES=0 VK_ICD_FILENAMES=$(abspath $(MESA)) \
	  $(BIN)/pytest tests/worker/test_architectures.py tests/worker/test_batching.py tests/worker/test_gpu_path.py \
	  tests/worker/test_int8_cache.py tests/worker/test_transfer.py tests/worker/test_experts_in_ram.py tests/local/test_experts_in_ram.py \
	  tests/worker/test_checkpoints.py::test_an_answer_from_a_checkpoint_has_the_logits_of_one_computed_afresh \
	  tests/worker/drafting/test_mtp.py tests/worker/drafting/test_recurrent_drafts.py \
	  tests/local/test_gpus.py tests/worker/tensor_parallel/test_slices.py::test_every_architecture_matches_the_unsplit_model

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# On kind, or on the cluster of E2E_KUBECONFIG, whose nodes must be able to get IMAGE.
e2e: $(VENV)/.e2e
	E2E_IMAGE=$(IMAGE) $(BIN)/pytest tests/e2e --override-ini addopts= $(E2E_FLAGS)

image:
	docker build --tag $(IMAGE) .

crd: $(VENV)/.runtime
	$(BIN)/python -m shardwright.api.crd >$(CRD)
	cp $(CRD) helm/shardwright/files/
	$(BIN)/python tools/spec_reference.py

format: $(VENV)/.test
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

clean:
	rm -rf $(VENV) build dist worker/shardwright_worker/ggml/lib .*_cache .hypothesis

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "Shardwright needs Python 3.11 or later. Name one with: make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# The package's build hook compiles ggml, and keeps it in build/ggml. pip hides what a hook prints, so it is said here.
$(VENV)/.ggml: tools/ggml/build tools/ggml/source.txt | $(BIN)/pip
	@command -v $(firstword $(CXX)) >/dev/null || \
	  { echo "ggml is compiled from source, and there is no C++ compiler ($(CXX)). Install one: apt install g++, dnf install gcc-c++ or xcode-select --install" >&2; exit 1; }
	@[ -n "$$SHARDWRIGHT_GGML" ] || $(BIN)/python tools/ggml/toolkits.py
	@touch $@

$(VENV)/.runtime: $(PACKAGE)
	@echo "Installing Shardwright in $(VENV)."
	@$(PIP) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.watching $(VENV)/.e2e: $(VENV)/.%: $(VENV)/.runtime
	@echo "Installing the extra: $*."
	@$(PIP) --editable '.[$*]'
	@touch $@

# Each call of pip builds the package again, so one call takes all extras. Most of PyTorch is never imported, so its
# bytecode is not compiled ahead.
$(VENV)/.all: $(PACKAGE)
	@echo "Installing Shardwright and all that its tests need in $(VENV)."
	@$(PIP) --no-compile --editable '.[test,watching,e2e]'
	@touch $(VENV)/.runtime $(VENV)/.test $(VENV)/.watching $(VENV)/.e2e $@

$(VULKAN)/libggml-vulkan.so: tools/ggml/source.txt | $(BIN)/pip
	@echo "Compiling ggml with its Vulkan back end. It takes ten minutes or more, once."
	@rm -rf $(VULKAN)
	@# Debian 12's headers are too old for ggml.
	@if [ -z "$$VULKAN_HEADERS" ] && ! grep -qs VK_EXT_layer_settings /usr/include/vulkan/vulkan_core.h && command -v micromamba >/dev/null; then \
	  micromamba create --quiet --yes --prefix $(abspath build/headers) --channel conda-forge --no-deps libvulkan-headers=1.4 || exit; \
	  export VULKAN_HEADERS=$(abspath build/headers/include); \
	fi; \
	archive=$$($(BIN)/python tools/ggml/fetch.py build/ggml) && CPU_VARIANTS=native tools/ggml/build "$$archive" $(VULKAN) cpu vulkan

build/mesa/$(LAVAPIPE):
	@command -v micromamba >/dev/null || \
	  { echo "This needs the software Vulkan driver of Mesa 25 or later. Install mesa-vulkan-drivers of Debian 13, or micromamba to fetch one." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath build/mesa) --channel conda-forge mesa-lavapipe=26.2
