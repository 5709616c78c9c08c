PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: test demo benchmark

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

demo: $(INSTALLED)
	$(BIN)/python -m nntorch.demo

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.run --sweep 5

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The library supports older releases too; these are the ones that the figures in docs/ were measured with.
$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable '.[dev]'
	touch $@
