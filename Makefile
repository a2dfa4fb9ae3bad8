# Each target installs what it needs: into .venv, or into .venv-full where that includes PyTorch.
PYTHON ?= python3
BIN := .venv/bin
FULL := .venv-full/bin
CLIENTS := .venv-clients/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)
# With GPU_PYTHON, test-gpu and bench-gpu install nothing and use that Python, for a machine without a network.
FROM_CHECKOUT := PYTHONPATH=runtime:server:proto:client:$$PYTHONPATH

# ONNX Runtime, the oracle of the tests, would otherwise report its use to Microsoft.
export ORT_DISABLE_TELEMETRY := 1
# Compiling all of PyTorch and SciPy takes longer than installing them. Python compiles what it imports, once.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-slow test-models test-partitions test-clients test-cuda test-gpu bench-gpu soak bench-serving lint format docs models bench bench-wide bench-fast bench-costs bench-text image clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

demo: .venv/installed ## Start a server and classify digits through it
	$(BIN)/foxfire demo

test: .venv/installed-test ## The tests that need no model download
	$(BIN)/python $(PYTEST)

test-slow: .venv-full/installed ## Conformance, fuzzing, faults and installation
	$(FULL)/python $(PYTEST) -m 'slow and not models' --ignore tests/cuda

test-models: models ## The tests on large models
	$(FULL)/python $(PYTEST) -m models --ignore tests/cuda

test-cuda: .venv/installed-test models ## The longer tests of the cuda backend, without a GPU
	$(BIN)/python $(PYTEST) -m 'slow or models' tests/cuda
	$(BIN)/python -m benchmarks.gpu --rehearse --peer-python $(FULL)/python

test-gpu: $(if $(GPU_PYTHON),,.venv/installed-test) ## The tests of the cuda backend, on a GPU
	$(FROM_CHECKOUT) FOXFIRE_TEST_CUDA=cuda $(or $(GPU_PYTHON),$(BIN)/python) $(PYTEST) -m 'not models' tests/cuda

test-clients: .venv-clients/installed ## tritonclient, KServe's client, grpcurl, perf_analyzer and Chromium against the server
	$(CLIENTS)/python -m pytest -q $(PYTEST_FLAGS) tests/serving/clients

test-partitions: .venv/installed-test ## All 225 random graphs, cut over cpu devices too
	ALL_GRAPHS=1 $(BIN)/python -m pytest -q -m '' tests/host/test_random_graphs.py

soak: .venv/installed-test ## 100,000 mixed requests with reloads
	SOAK_REQUESTS=100000 $(BIN)/python -m pytest -qs -m slow --timeout 7200 tests/serving/test_soak.py

bench-serving: models .venv-clients/installed .venv-triton/installed ## Requests per second beside Triton, and health under overload
	$(CLIENTS)/python -m benchmarks.serving
	$(CLIENTS)/python -m benchmarks.overload

lint: .venv/installed-lint ## Style, types, import layers and generated stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check

format: .venv/installed-lint ## Format the code
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

docs: .venv/installed-test ## Generate docs/operators.md
	$(BIN)/python -m docs.operators > docs/operators.md

models: .venv-full/installed ## Download and export the large models that the cache lacks
	$(FULL)/python -m benchmarks.models

bench: models ## Speed beside ONNX Runtime and OpenVINO
	$(FULL)/pip install -q --no-deps openvino  # Its dependencies include a telemetry package.
	$(FULL)/python -m benchmarks.speed

bench-wide: models ## Speed of the wide set of networks beside ONNX Runtime
	$(FULL)/python -m benchmarks.speed -g wide -g wide-held-out -t 1 --no-openvino --output build/benchmarks/wide

bench-fast: models ## Speed of precision=fast beside ONNX Runtime and OpenVINO
	$(FULL)/pip install -q --no-deps openvino
	$(FULL)/python -m benchmarks.models dinov2-small
	$(FULL)/python -m benchmarks.speed --fast

bench-costs: models ## Decoding, loading, memory, overheads, lookups and the interpreter
	$(FULL)/python -m benchmarks.decoding
	$(FULL)/python -m benchmarks.products
	$(FULL)/python -m benchmarks.costs
	$(FULL)/python -m benchmarks.overhead
	$(FULL)/python -m benchmarks.sharing
	$(FULL)/python -m benchmarks.embeddings
	$(FULL)/python -m benchmarks.interpreter
	$(FULL)/python -m benchmarks.loading
	$(FULL)/python -m benchmarks.starting

bench-text: models ## Reranking, embeddings and generation beside ONNX Runtime
	$(FULL)/python -m benchmarks.text
	$(FULL)/python -m benchmarks.generation

bench-gpu: $(if $(GPU_PYTHON),,.venv/installed-test .venv-full/installed) ## Speed on a GPU beside PyTorch
	$(FROM_CHECKOUT) $(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu --peer-python $(or $(GPU_PYTHON),$(FULL)/python)

image: .venv/installed ## Build the Dockerfile with buildah, and get an inference from it (as root)
	$(BIN)/python deploy/check_image.py

clean: ## Remove the environments and what was built
	rm -rf .venv .venv-* build dist

.PRECIOUS: %/bin/pip
%/bin/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Foxfire needs Python 3.11 or later; set PYTHON")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q 'pip>=25.1'

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install -q -e '.[cuda]' --group test
	@touch $@

.venv/installed-lint: .venv/installed-test
	$(BIN)/pip install -q --group lint
	@touch $@

# It lacks the extra cuda, because PyTorch pins another release of Triton.
.venv-full/installed: pyproject.toml | $(FULL)/pip
	$(FULL)/pip install -q -e . --group test --group cluster --group models
	@touch $@

# With NumPy 2, this Triton answers with empty tensors.
.venv-triton/installed: | .venv-triton/bin/pip
	.venv-triton/bin/pip install -q 'numpy<2' 'onnxruntime==1.32.*'
	.venv-triton/bin/pip install -q --no-deps nvidia-pytriton==0.7.0
	@touch $@

.venv-clients/installed: pyproject.toml tests/serving/clients/install_tools.sh | $(CLIENTS)/pip
	$(CLIENTS)/pip install -q -e . --group clients
	tests/serving/clients/install_tools.sh .venv-clients
	@touch $@
