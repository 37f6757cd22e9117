# Each target first builds the environment that it needs, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --disable-pip-version-check --quiet
EXTRAS := dev,ray,s3,math,quantize,megatron,cuda,swarm,tensorboard,wandb
# Many tests wait for a process or a timeout, so one more worker than there are cores keeps them busy. Each takes 2 GB.
JOBS ?= $(shell n=$$(env -u OMP_NUM_THREADS nproc); echo $$((n < 8 ? n + 1 : 8)))
SOURCE_PATH := $(CURDIR)/src:$(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
RUN := $(if $(wildcard .venv/.dev),$(BIN)/python,$(PYTHON))

.PHONY: demo install test test-slurm test-all test-lowest test-gpu soak simulation lint bytecode bench constraints

demo: .venv/.core
	$(BIN)/python examples/demo.py

install: .venv/.dev

test: lint bytecode
	$(BIN)/pytest -n $(JOBS) -m 'not slow and not slurm' $(ARGS)

test-slurm: install bytecode
	$(BIN)/pytest -n 2 tests/cluster/test_slurm.py tests/cluster/test_slurm_jobs.py $(ARGS)

test-all: lint bytecode .venv-bench/.peers
	$(BIN)/pytest -n $(JOBS) $(ARGS)

# The tests of `make test`, on the lowest versions of Ray, torch and transformers that pyproject.toml allows.
test-lowest: .venv-lowest/.dev
	.venv-lowest/bin/python -m tests.lowest check
	.venv-lowest/bin/python -m compileall -q src tests
	.venv-lowest/bin/pytest -n $(JOBS) -m 'not slow and not slurm' $(ARGS)

# It installs nothing, for a GPU machine with an environment of its own: .venv if that is there, else PYTHON's.
test-gpu: export PYTHONPATH := $(SOURCE_PATH)
test-gpu:
	@$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU here.")'
	failed=0; \
	$(RUN) -m pytest -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests) $(ARGS) || failed=1; \
	for engine in fsdp megatron; do for mode in '' --memory-saver; do \
	  $(RUN) -m shoal bench offload --engine $$engine $$mode || failed=1; \
	done; done; \
	$(RUN) -m benchmarks.sides.fsdp_turns 135M || failed=1; \
	exit $$failed

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# As an installed package has. Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile Shoal again.
bytecode: .venv/.core
	$(BIN)/python -m compileall -q src tests

soak: install bytecode
	$(BIN)/python -m tests.soak $(ARGS)

simulation: install
	$(BIN)/python -m tests.simulation $(ARGS)

ifeq ($(firstword $(ARGS)),gpu)
# As test-gpu, it installs nothing. TRL comes from .venv-bench if that is there, and else from the same environment.
bench: export PYTHONPATH := $(SOURCE_PATH)
bench:
	$(RUN) -m benchmarks $(if $(wildcard .venv-bench/.peers),,--peer-python "$$(command -v $(RUN))") $(ARGS)
else
bench: install bytecode .venv-bench/.peers
	$(BIN)/python -m benchmarks $(ARGS)
endif

# Pin what is installed now. A build's local label, such as torch's "+cpu", differs between machines.
constraints:
	{ echo "# The development environment. Written by \`make constraints\`."; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.txt

.venv/.core: pyproject.toml constraints.txt
	@echo "Installing Shoal into .venv. The first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/python $(PIP) --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@# The tests read its real chat templates, and never import it.
	$(BIN)/python $(PIP) --constraint constraints.txt --no-deps trl
	touch $@

.venv-lowest/.dev: pyproject.toml constraints.txt tests/lowest.py
	@echo "Installing the lowest versions into .venv-lowest. The first time takes a few minutes."
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m tests.lowest constraints > .venv-lowest/constraints.txt
	.venv-lowest/bin/python $(PIP) --constraint .venv-lowest/constraints.txt --editable '.[$(EXTRAS)]'
	.venv-lowest/bin/python $(PIP) --constraint .venv-lowest/constraints.txt --no-deps trl
	touch $@

.venv-bench/.peers: benchmarks/requirements.txt
	@echo "Installing the peers into .venv-bench. The first time takes a few minutes."
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(PIP) --requirement $<
	touch $@
