PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench sweep bench-models cute

demo: .venv/examples.stamp
	$(BIN)/python examples/demo.py

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ROWS="plain linear-gelu" OPTIONS="--peers numpy,torch --verbose"
bench: .venv/bench.stamp
	@$(BIN)/python -m benchmarks $(ROWS) $(OPTIONS)

sweep: .venv/dev.stamp
	@$(BIN)/python -m benchmarks.sweep $(OPTIONS)

bench-models: .venv/bench.stamp
	@$(BIN)/python -m benchmarks.models encoders $(OPTIONS)
	@$(BIN)/python -m benchmarks.models decoder $(OPTIONS)

# Checks the PTX simulator against what nvcc makes of CuTe. It needs g++.
cute: .venv/cute.stamp
	$(BIN)/pytest tests/cuda/against_cute.py

# A stamp records that the extra of its name is installed.
.venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
