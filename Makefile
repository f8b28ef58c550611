# make run        train an agent on CartPole through a private server
# make test       lint, type checks, the API reference and tests
# make serve      run the server
# make bench      run the benchmarks; ARGS=--help lists them
# make lowest     test with the lowest declared versions; ARGS=--help lists the checks
# make reference  build the API reference in build/reference
# make format     format the code and apply the linter's fixes
#
# ARGS goes to the program that the target runs: make serve ARGS="--port 9000"
# PYTHON makes the virtual environment: make run PYTHON=python3.12

PYTHON ?= python3

# Paths stay relative, since make cannot cope with spaces in them.
VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt

.PHONY: run test serve bench lowest reference format
# Two pips must not write to the environment at once.
.NOTPARALLEL:

run: $(VENV)/.installed-run
	$(BIN)/python examples/apex_dqn.py $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# The kernels compile beside mypy. Otherwise each test worker would compile them.
	$(BIN)/python -c 'import replayhub_server.api.server' & \
		$(BIN)/mypy; status=$$?; wait; exit $$status
	$(BIN)/lint-imports
	$(BIN)/python scripts/reference.py
	$(BIN)/pytest -n 2 $(ARGS)

serve: $(VENV)/.installed-serve
	$(BIN)/replayhub serve $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

lowest: $(VENV)/.installed-lowest
	$(BIN)/python scripts/lowest.py $(ARGS)

reference: $(VENV)/.installed-docs
	$(BIN)/python scripts/reference.py

format: $(VENV)/.installed-format
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(VENV)/.installed-run: WANTED := --editable '.[torch,gymnasium]'
$(VENV)/.installed-dev: WANTED := --editable '.[dev]'
$(VENV)/.installed-serve: WANTED := --editable .
$(VENV)/.installed-bench: WANTED := --editable '.[bench]'
$(VENV)/.installed-docs: WANTED := --editable '.[docs]'
$(VENV)/.installed-lowest: WANTED := packaging uv
$(VENV)/.installed-format: WANTED := ruff

$(VENV)/.installed-run $(VENV)/.installed-dev $(VENV)/.installed-docs: NOTICE = $(TORCH_NOTICE)
TORCH_NOTICE = [ "$$(uname)" != Linux ] || [ -n "$$PIP_EXTRA_INDEX_URL" ] || \
	[ -e $(BIN)/torchrun ] || printf '%s\n' \
	"On Linux, PyTorch comes with several GB of CUDA libraries. To do without them, run:" \
	"  PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu make $(MAKECMDGOALS)"

# pip goes first, since the one that comes with Python may not know --build-constraint.
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	@$(NOTICE)
	$(PIP_INSTALL) --quiet pip
	$(PIP_INSTALL) --build-constraint constraints.txt $(WANTED)
	@touch $@

# Not bin/python, which a failed `-m venv` leaves behind.
$(BIN)/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "ReplayHub needs Python 3.11 or newer, but $(PYTHON) is" \
			"$$("$(PYTHON)" --version 2>&1 | grep '^Python ' || echo missing)."; \
		echo "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
		exit 1; } >&2
	"$(PYTHON)" -m venv $(VENV)
