PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# Without bytecode files, every Ray worker starts several times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-extended test-all quick lint bench gpu-check

serve: .venv/.voice
	@exec $(BIN)/ray-omni serve deployments/cpu.yaml

test: .venv/.dev
	$(PYTEST) -m "not extended" $(ARGS)

test-extended: .venv/.dev
	$(PYTEST) -m extended $(ARGS)

# Both tiers in one run, so that they share their servers.
test-all: .venv/.dev
	$(PYTEST) $(ARGS)

quick: .venv/.dev
	$(PYTEST) -m "not slow and not extended" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

gpu-check: .venv/.dev
	$(BIN)/python -m bench.gpu_check $(ARGS)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Name one with PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

INSTALL = $(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --editable

# On Linux, torch's usual build brings 4 GiB of CUDA libraries. Its CPU build is on an index that some networks block.
WANTS_CPU_TORCH = [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && [ ! -e .venv/.dev ]

.venv/.voice: pyproject.toml constraints.txt | $(BIN)/uv
	{ $(WANTS_CPU_TORCH) && $(INSTALL) ".[voice,webrtc]" --torch-backend cpu; } || $(INSTALL) ".[voice,webrtc]"
	@touch $@

# vLLM's wheel is for Linux alone. It needs torch's usual build, in place of the one that `make serve` may have taken.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) ".[voice,webrtc,dev$(if $(filter Linux,$(shell uname)),$(shell echo ,vllm))]" \
		--reinstall-package torch --reinstall-package torchvision
	@# Only for what they ship: the Smart Turn model with its makers' feature code, and many models' chat templates.
	$(BIN)/uv pip install --python $(BIN)/python --no-deps pipecat-ai==1.19.0 trl==1.20.0
	@touch $@ .venv/.voice
