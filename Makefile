PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Only a small part of what is installed is ever imported, so Python compiles that part, and pip nothing.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test mypy pytest demo benchmark

# mypy uses one core, so it runs beside pytest.
test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 --keep-going mypy pytest

mypy: $(INSTALLED)
	$(BIN)/mypy

pytest: $(INSTALLED)
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

demo: $(INSTALLED)
	$(BIN)/python -m nntorch.demo

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.others
	$(BIN)/python -m benchmarks.run --sweep 5

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The library supports older releases too; these are the ones that the figures in docs/ were measured with.
$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile torch==2.14.1 torchvision==0.29.1 --editable '.[dev]'
	touch $@
