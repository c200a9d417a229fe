PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
OLDEST_TESTS := tests/cntk_files tests/formats/test_old_files.py tests/test_onnx.py \
	tests/onnx_files/test_bad_files.py tests/io/test_image_files.py tests/io/test_images.py \
	tests/io/test_from_data.py tests/sessions/test_writers.py tests/compiler/test_threads.py \
	tests/distributed/test_one_process.py

.PHONY: demo test oldest windows arm lint bench gpu

demo: .venv/.tutorials
	$(BIN)/python tutorials/ppo_cartpole.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2

# The tests that lean most on other libraries, with those at their lower bounds.
oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest -q -n 2 $(OLDEST_TESTS)

# The core tests on other systems. Each script installs that system's Python under .venv.
windows:
	PYTHON=$(PYTHON) tests/systems/windows -m tests.systems

arm:
	PYTHON=$(PYTHON) tests/systems/arm -m tests.systems --short

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/models/run.py
	$(BIN)/python benchmarks/programs.py
	$(BIN)/python benchmarks/deployment.py

# For a machine with an NVIDIA GPU: the tests on it, then the models beside PyTorch's.
gpu: .venv/.dev .venv/.bench .venv/.cuda
	$(BIN)/python benchmarks/gpu.py

# A stamp for each set of extras, so that they are installed again only when setup.cfg changes.
.venv/.%: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@

# Each `name>=version` of setup.cfg becomes `name==version`.
$(OLDEST)/.installed: setup.cfg | .venv/.dev
	$(PYTHON) -m venv --clear --without-pip $(OLDEST)
	sed -nE 's/^ +([[:alnum:]_-]+)>=([0-9.]+).*/\1==\2/p' setup.cfg > $(OLDEST)/bounds.txt
	$(BIN)/python -m pip --python $(OLDEST)/bin/python install -q --no-compile \
		-c $(OLDEST)/bounds.txt -e '.[mpi,tensorboard]' onnxruntime pytest pytest-xdist
	touch $@
