PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/.tutorials
	$(BIN)/python tutorials/ppo_cartpole.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/compare.py

# For a machine with an NVIDIA GPU: the tests on it, then small and chip-filling benchmarks.
gpu: .venv/.dev .venv/.bench .venv/.cuda
	$(BIN)/python -m pip install -q 'jax[cuda13]'
	$(BIN)/python -m pytest -q --gpu
	$(BIN)/python benchmarks/compare.py --device cuda
	$(BIN)/python benchmarks/compare.py --device cuda --scale 32

# A stamp for each set of extras, so that they are installed again only when setup.cfg changes.
.venv/.%: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
