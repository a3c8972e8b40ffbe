PYTHON ?= python3
BIN := .venv/bin

.PHONY: plan test benchmarks tables clean

plan: .venv/installed
	$(BIN)/synth plan ndv4 alltoall --nodes 4 --fabric rail-only --size 1MB -o a2a.xml

test: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q synth
	$(BIN)/pytest -q -n 2 --dist worksteal

benchmarks: .venv/installed-for-tests
	$(BIN)/python benchmarks/everything.py
	$(BIN)/python benchmarks/picture.py

tables: .venv/installed
	$(BIN)/python -m synth.tuning.regenerate

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[test]'
	touch $@ .venv/installed

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache a2a.xml
