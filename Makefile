PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint wheel calibration

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Huge pages spare the tests that load checkpoints a third of their time in the operating system.
test: $(VENV)/.installed
	OPENBLAS_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.installed
	rm -rf dist
	$(BIN)/python -m build --wheel

# DATA is a folder with kernels/*.csv and serving/measurements.csv; see docs/accuracy.md.
calibration: $(VENV)/.installed
	$(BIN)/superchip calibrate $(DATA)/serving/measurements.csv --also examples/hopper.csv \
		--kernels $(DATA)/kernels --fresh --cross-validate --save emulator/cost/calibration.json \
		--credit "Fitted to measurements by NVIDIA (aiconfigurator, TensorRT-LLM) and SemiAnalysis (InferenceX), under Apache-2.0."

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
