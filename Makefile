PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
QUICK := runs/quickstart
# The tests' models are too small to gain from threads, so run one single-threaded worker per core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup

.PHONY: install quickstart test test-all test-gpu gpu-kit lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard detkit/ops/cpu/*.cpp detkit/ops/cpu/*.h)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("detkit needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,export]'
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/python tools/train.py config=quickstart output_dir=$(QUICK) overwrite=true
	$(BIN)/python tools/eval.py checkpoint=$(QUICK)/best.pt data.root=$(QUICK)/shapes
	$(BIN)/python tools/predict.py checkpoint=$(QUICK)/best.pt 'input=$(QUICK)/shapes/images/val_*'
	@echo "Look at $(QUICK)/predict/pictures and $(QUICK)/eval/report.html"

test: $(INSTALLED)
	$(PYTEST)

test-all: $(INSTALLED)
	$(PYTEST) -m 'slow or not slow'

test-gpu: $(INSTALLED)
	$(BIN)/python tools/gpu_check.py

gpu-kit: $(INSTALLED)
	$(BIN)/python tools/pack_gpu_kit.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python tools/write_references.py
