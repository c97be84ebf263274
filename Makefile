# Each target sets up what it needs. To use a torch of your own, install it into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= vision,dev
OUT ?= build/gpu-check
BENCHES ?= speed scale report verdicts prediction
BIN = $(VENV)/bin

.PHONY: harvest test test-quick lint bench gpu-check test-torch reference

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@

harvest: $(VENV)/installed
	$(BIN)/shapelog harvest --models all --suite builtin
	$(BIN)/shapelog replay aten.mm

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

test-quick: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not process and not slow' $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every script runs, even after one has missed a target. make bench BENCHES='scale report'
bench: $(VENV)/installed
	missed=; for name in $(BENCHES); do \
		$(BIN)/python -m scripts.bench.$$name || missed="$$missed $$name"; \
	done; test -z "$$missed" || { echo "missed a target:$$missed"; exit 1; }

# It installs nothing, and uses the torch that $(PYTHON) has.
gpu-check:
	$(PYTHON) scripts/check_gpu.py --out $(OUT)

# make test-torch TORCH=2.9.1 [TRANSFORMERS=4.57.6]
test-torch:
	$(if $(TORCH),,$(error name a version, as in `make test-torch TORCH=2.9.1`))
	$(MAKE) test VENV=.venv-$(TORCH)-$(TRANSFORMERS) EXTRAS=dev \
		PINS='torch==$(TORCH) $(TRANSFORMERS:%=transformers==%)'

# make reference TORCHBENCH_DIR=path/to/benchmark DETECTRON2_DIR=path/to/detectron2
# torchbench needs transformers 4 and the LLM suite needs 5, so each has an environment.
# A torchbench model always fails, which the reference records, so a status of 1 is no error.
reference: $(VENV)/installed
	$(if $(TORCHBENCH_DIR),,$(error name a checkout, as in `make reference TORCHBENCH_DIR=DIR`))
	$(if $(DETECTRON2_DIR),,$(error name a checkout of detectron2 too, as DETECTRON2_DIR=DIR))
	$(MAKE) .venv-torchbench/installed VENV=.venv-torchbench EXTRAS=torchbench
	rm -rf build/reference
	.venv-torchbench/bin/shapelog harvest --models all --suite torchbench --device sim:a100 \
		--torchbench '$(TORCHBENCH_DIR)' --detectron2 '$(DETECTRON2_DIR)' \
		--logs build/reference/torchbench || test $$? = 1
	$(BIN)/python -m scripts.reference.llm_grid build/reference/llm
	$(BIN)/python -m scripts.reference.merge build/reference
