# Everything is installed into .venv and .engines, but for the system tools that `make test` needs.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/uv --quiet pip install --compile-bytecode
export AUTOTUNE_HOME := $(CURDIR)/.engines
# uv does not read pip's settings. The CPU build of torch comes from those links if it is there, else from PyTorch.
LINKS := $(addprefix --find-links ,$(PIP_FIND_LINKS))
PACKAGES := catatonit chromium docker-compose iproute2 nginx-light podman postgresql runc strace systemd zsh
TOOLS := catatonit chromium docker-compose ip nginx pg_createcluster podman runc strace systemd-analyze zsh
# The tests often wait for an engine, so there is one worker more than cores. conftest.py says which tests share one.
WORKERS ?= $(shell n=$$(nproc); echo $$((n < 4 ? n + 1 : 4)))
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --durations 10
export PATH := $(PATH):/usr/sbin
# Each process would otherwise keep a busy thread on every core.
export OPENBLAS_NUM_THREADS := 1
# The tests start autotune many times, and each start would compile all of it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check quick-tests lint verify gpu engines tools reference requirements

demo: .engines/vllm/README
	$(BIN)/autotune run studies/demo.yaml

test: tools lint engines
	$(PYTEST) -m "not verify and not gpu"

# Needs no root, no system tool and no engine.
check: .venv/installed
	$(MAKE) --no-print-directory -j2 --output-sync=target lint quick-tests

quick-tests: .venv/installed
	$(PYTEST) -m "not slow and not real and not verify and not gpu"

verify: tools engines
	$(BIN)/pytest -m verify --timeout 2400

# TORCH_PYTHON names a Python whose torch is built for CUDA, such as an engine's.
gpu: .venv/installed
	$(BIN)/pytest -m gpu -s

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

engines: .engines/vllm/README .engines/vllm-current/installed .engines/parsers/installed .engines/kube/installed

tools:
	@missing=$$(for tool in $(TOOLS); do command -v $$tool >/dev/null || printf ' %s' $$tool; done); \
	[ -z "$$missing" ] || echo "These tests need tools that are missing:$$missing."; \
	if [ "$$(id -u)" != 0 ]; then \
	  echo "These tests need root, for Podman and network namespaces. Use sudo, or run 'make check'."; exit 1; \
	elif [ -n "$$missing" ]; then \
	  command -v apt-get >/dev/null || { echo "Install them, or run 'make check'."; exit 1; }; \
	  echo "Installing them with apt-get."; apt-get update -qq && \
	  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(PACKAGES); \
	fi

reference: .venv/installed
	$(BIN)/python scripts/reference.py

requirements: .venv/installed
	$(BIN)/uv --quiet pip compile --no-header --no-annotate --universal --python-version 3.11 \
	  pyproject.toml requirements/dev.in --extra postgres -o requirements/dev.txt
	$(BIN)/uv --quiet pip compile --no-header --no-annotate $(or $(LINKS),--torch-backend cpu) \
	  requirements/parsers.in -o requirements/parsers.txt

.venv/installed: pyproject.toml requirements/dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip --quiet install --constraint requirements/dev.txt uv
	$(PIP) --python .venv -r requirements/dev.txt -e .
	touch $@

# A community build of vLLM for the CPU, not its makers'. The command says so too.
.engines/vllm/README: | .venv/installed
	$(BIN)/autotune engine install vllm --community-build

# vLLM's current release without its dependencies, laid over the CPU build: enough for its parser and configuration.
.engines/vllm-current/installed: | .engines/vllm/README
	$(PIP) --python .engines/vllm --no-deps --target $(@D) vllm==0.35.0 orjson==3.13.0
	touch $@

# LMDeploy and SGLang without their kernels: enough for their parsers and LMDeploy's HTTP layer.
.engines/parsers/installed: requirements/parsers.txt | .venv/installed
	$(BIN)/uv --quiet venv --clear --python $(BIN)/python .engines/parsers
	$(PIP) --python .engines/parsers $(LINKS) -r $< || $(PIP) --python .engines/parsers --torch-backend cpu -r $<
	$(PIP) --python .engines/parsers --no-deps lmdeploy==0.18.0 sglang==1.0.1
	touch $@

# A Kubernetes control plane, kubectl, Helm and actionlint. Never run the kubelet among them: it takes over the host.
.engines/kube/installed:
	@command -v micromamba >/dev/null || { echo "The Kubernetes tests need micromamba. Install it first."; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
	  actionlint etcd kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4
	touch $@
