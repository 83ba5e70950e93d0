# Any Python 3 can install uv. uv then finds the version in .python-version, or downloads it.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/sprompts demo

# Two test files at a time with one core each, since many tests wait for a server.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --system-certs --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --system-certs --clear --seed .venv

# Runs outside the checkout, where a pyenv shim does not insist on .python-version.
$(UV):
	cd / && $(PYTHON) -m venv '$(CURDIR)/.tools'
	.tools/bin/python -m pip install --quiet --disable-pip-version-check uv
