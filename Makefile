PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
QUICK := runs/quickstart
# The tests' models are too small to share out over threads, so each core takes tests of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup

.PHONY: install quickstart test test-all test-gpu lint docs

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

# Every part runs even if an earlier one fails, so that one report holds all that a card can tell.
test-gpu: SHELL := bash
test-gpu: GPU := runs/gpu
test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no CUDA card.")'
	@mkdir -p $(GPU); set -o pipefail; { \
	  failed=0; \
	  part() { echo; echo "== python $$*"; $(BIN)/python "$$@" || { echo "== FAILED"; failed=1; }; }; \
	  part tools/doctor.py; \
	  part -m pytest -q -rfEs -m gpu; \
	  part tools/train.py config=quickstart device=cuda train.max_minutes=1 output_dir=$(GPU)/train overwrite=true; \
	  part tools/benchmark.py suite=ops device=cuda output_dir=$(GPU)/benchmark-ops overwrite=true; \
	  part tools/benchmark.py suite=train device=cuda output_dir=$(GPU)/benchmark-train overwrite=true; \
	  echo; echo "== $$SECONDS seconds in all. This report is $(GPU)/report.txt"; \
	  exit $$failed; \
	} 2>&1 | tee $(GPU)/report.txt

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python tools/write_key_reference.py docs/keys.md
