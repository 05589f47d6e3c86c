PYTHON ?= python3
RANKS ?= $(shell .venv/bin/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")
BIN := .venv/bin

.PHONY: train test test-quick lint bench gpu-report

train: .venv/.base
	$(BIN)/python -m torch.distributed.run --standalone --nproc-per-node $(RANKS) train.py $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

test-quick: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

# It installs nothing, so it also runs where there is no network.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_report.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

EXTRAS_dev := [all,dev]
EXTRAS_bench := [bench]

.venv/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(EXTRAS_$*)'
	touch $@
