# Each target makes the virtual environment that it needs. EXTRA_PACKAGES adds to the tests' one.
PYTHON ?= python3
EXTRA_PACKAGES ?=

NOTEBOOK_FLAGS ?=

.PHONY: demo test lint notebooks

demo: .venv-demo/installed
	.venv-demo/bin/costmodel estimate resnet50 --device h100-sxm

test: .venv/installed
	$(if $(EXTRA_PACKAGES),.venv/bin/pip install --quiet $(EXTRA_PACKAGES))
	.venv/bin/pytest -q -rs -n auto --maxprocesses 4

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

notebooks: .venv/installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" jupyter execute $(NOTEBOOK_FLAGS) notebooks/*.ipynb

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@
