PYTHON ?= python3
BIN := .venv/bin

# Tests start hundreds of Python processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-cluster test-model lint simulate generate

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/regenerate.py

test: install
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow and not local_model and not two_nodes" $(PYTEST_ARGS)

test-slow: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(PYTEST_ARGS)

# Needs PostgreSQL's programs and `unshare --mount`.
test-cluster: install
	$(BIN)/python -m pytest -m two_nodes tests/cluster $(PYTEST_ARGS)

# Needs .ci/local_model/install.
test-model: install
	$(BIN)/python -m pytest -m local_model tests/models $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: install
	$(BIN)/python -m pytest tests/crashes/test_simulation.py --schedules 10000

generate: install
	$(BIN)/python -m pytest tests/generated/test_programs.py -s --timeout 0 -m "not ray" --programs 5000 $(PYTEST_ARGS)
	$(BIN)/python -m pytest tests/generated/test_programs.py -s --timeout 0 -m ray --programs 500 $(PYTEST_ARGS)
