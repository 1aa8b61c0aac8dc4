PYTHON ?= python3
BIN := .venv/bin
HAS_GPU := $(shell command -v nvidia-smi)

.PHONY: demo test test-slow test-gpu sanitize lint bench bench-gpu sweep sweep-gpu bench-models bench-models-gpu cute

demo: .venv/$(if $(HAS_GPU),gpu,examples).stamp
	$(BIN)/python examples/demo.py

# Many tests start a process, which would compile the source again if it cannot save bytecode.
test: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 -m "not slow"

test-slow: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 -m slow
	$(BIN)/python -m tests.interop.samples
	$(BIN)/python -m tests.interop.tools
	$(BIN)/python -m tests.interop.damage 0 30000
	$(BIN)/python -m tests.fuzz.cases 0 3000
	$(BIN)/python -m tests.fuzz.programs 0 200
	$(BIN)/python -m tests.fuzz.states 0 1000
	$(BIN)/python -m tests.chains.programs 0 1000

GPU_TESTS = $(BIN)/python -m pytest -m gpu --numprocesses 8 --dist worksteal
FAMILIES = $(wildcard $(patsubst %,tests/cuda/test_%.py,values hopper* doubles scan* selections chains heads gathers))

test-gpu: .venv/dev.stamp
	nvidia-smi --list-gpus
	$(GPU_TESTS) tests/cuda tests/indices $(OPTIONS)

# Every family of kernels under NVIDIA's compute-sanitizer, which comes with the CUDA toolkit.
sanitize: .venv/dev.stamp
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
			$(GPU_TESTS) $(FAMILIES) $(OPTIONS) || exit; \
	done

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ROWS="plain linear-gelu" OPTIONS="--peers numpy,torch --verbose"
bench: .venv/bench.stamp
	@$(BIN)/python -m benchmarks $(ROWS) $(OPTIONS)

bench-gpu: .venv/gpu.stamp
	@$(BIN)/python -m benchmarks.gpu $(ROWS) $(OPTIONS)

sweep-gpu: .venv/gpu.stamp
	@$(BIN)/python -m benchmarks.gpu.shapes $(OPTIONS)

sweep: .venv/dev.stamp
	@$(BIN)/python -m benchmarks.sweep $(OPTIONS)

bench-models: .venv/bench.stamp
	@$(BIN)/python -m benchmarks.models encoders $(OPTIONS)
	@$(BIN)/python -m benchmarks.models decoder $(OPTIONS)
	@$(BIN)/python -m benchmarks.models generation $(OPTIONS)

bench-models-gpu: .venv/gpu.stamp
	@$(BIN)/python -m benchmarks.gpu.models $(ROWS) $(OPTIONS)

# Checks the PTX simulator against what nvcc makes of CuTe. It needs g++.
cute: .venv/cute.stamp
	$(BIN)/pytest tests/cuda/against_cute.py

# A stamp records that the extra of its name is installed.
.venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
