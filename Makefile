# Builds, checks and runs Moorage. Needs only python3 and make; see docs/developers/development.md.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PIP := -m pip --disable-pip-version-check --quiet
# More workers than cores, as the tests of a cluster mostly wait. With bytecode kept, a changed file is compiled once.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 6 --dist loadfile --no-loadscope-reorder

# $(call stubs,DIR) writes the gRPC stubs under DIR.
stubs = PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I protos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	protos/moorage/v1/*.proto
# Starts a command that needs "$$scratch", a directory that goes when the command ends.
with_scratch = scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT

.PHONY: install demo test pytest test-nodes quick lint lint-protos protos deploy docs lock bench

install: $(INSTALLED)

# Compiling apart from pip uses every core. A file that does not compile is no reason to stop.
$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Moorage needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) install --no-compile --no-deps -r requirements.lock
	$(BIN)/python $(PIP) install --no-index --no-build-isolation -e '.[dev]' \
		|| { echo "If pyproject.toml has a new dependency, run: make lock" >&2; exit 1; }
	$(BIN)/python -m compileall -qq -j0 -x '/(tests|pip|mypy|mypyc)/' .venv/lib lib services adapters apps || true
	touch $@

demo: install
	$(BIN)/moorage demo

# Side by side, as the linters use only one core.
test: install
	$(MAKE) --no-print-directory --jobs=2 --keep-going lint pytest

pytest: install
	$(PYTEST)

# Needs root; see docs/developers/development.md. Each worker runs a cluster of its own.
test-nodes: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder tests/nodes

quick: lint
	$(PYTEST) -m "not slow"

lint: install lint-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-protos: install
	buf=$$($(BIN)/python -m moorage_sandbox.programs buf) && cd protos && "$$buf" lint
	@$(with_scratch) && $(call stubs,"$$scratch") \
		&& diff -rq -x __init__.py -x __pycache__ "$$scratch/moorage/v1" lib/moorage/v1 \
		|| { echo "The stubs in lib/moorage/v1 are out of date. Run: make protos" >&2; exit 1; }

protos: install
	$(call stubs,lib)

deploy: install
	$(BIN)/python deploy/render.py

docs: install
	$(BIN)/python docs/render.py

# Keeps the versions that are in the lock. The build backend is locked too, so that an install resolves nothing.
lock:
	$(with_scratch) && touch requirements.lock && $(PYTHON) -m venv "$$scratch" \
		&& "$$scratch/bin/python" $(PIP) install --no-compile -c requirements.lock -e '.[dev]' hatchling editables \
		&& "$$scratch/bin/python" -m pip freeze --all --exclude pip --exclude-editable > "$$scratch/lock" \
		&& cp "$$scratch/lock" requirements.lock

bench: install
	$(BIN)/python -m benchmarks $(NAME) $(if $(TRACES),--traces "$(TRACES)")
