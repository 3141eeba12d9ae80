PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
SEQLAB_DATA ?= $(wildcard $(abspath ../shared/data))
BIN := $(abspath $(VENV))/bin
PYTEST := pytest --quiet --numprocesses 2 --dist loadfile
export PATH := $(BIN):$(PATH)
# Setup compiles nothing, which saves minutes. The modules that are used must then be kept once compiled.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test other-checks lint exports notebooks run-notebooks pytest faults export docs bench bench-quick test-gpu test-colab wheel screenshots

setup: $(VENV)/.installed

# Two tests use sil-machine, which is kept apart, as its requirements would downgrade others.
$(VENV)/.installed: settings.ini setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python scripts/install_torch.py $(TORCH)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/sil-machine sil-machine==1.9.3 'charset-normalizer<3'
	touch $@

demo: setup
	$(BIN)/seqlab demo

# These checks expect a CPU's exact results, on any machine.
notebooks pytest faults bench-quick test-colab wheel: export CUDA_VISIBLE_DEVICES =

test-gpu: setup
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU.")'
	SEQLAB_TEST_GPU=1 $(BIN)/pytest --quiet tests/test_gpu.py

# The other checks take the processor time that pytest leaves while it waits for processes and the browser.
test: setup
	$(MAKE) --jobs 2 --output-sync pytest other-checks

# The notebooks come last, as only they can use both cores once pytest has ended.
other-checks: setup
	nice $(MAKE) --jobs 1 lint exports bench-quick notebooks

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

exports: setup
	$(BIN)/python scripts/check_exports.py

# Without the corpora, these tutorials would download them.
SKIPPED := $(if $(SEQLAB_DATA),,$(shell grep --files-with-matches SEQLAB_DATA nbs/tutorials/*.ipynb))

# nbdev_test passes when it finds no notebook, and shares state between notebooks under one worker.
# Its workers exit without removing their temporary folders, in which the tutorials leave gigabytes.
notebooks: setup
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && trap 'exit 130' INT TERM HUP && \
		TMPDIR=$$scratch $(MAKE) run-notebooks

run-notebooks:
	test -n "$$(find nbs -name '*.ipynb')"
	SEQLAB_QUICK=1 SEQLAB_DATA=$(SEQLAB_DATA) OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n_workers 2 $(if $(SKIPPED),--skip_folder_re '^([_.]|tutorials$$)')
	for notebook in $(if $(SKIPPED),$(filter-out $(SKIPPED),$(wildcard nbs/tutorials/*.ipynb))); do \
		SEQLAB_QUICK=1 OMP_NUM_THREADS=1 $(BIN)/nbdev_test --path $$notebook || exit; done
	@$(if $(SKIPPED),echo "SKIPPED $(SKIPPED): set SEQLAB_DATA to the folder of test corpora")

pytest: setup
	SEQLAB_DATA=$(SEQLAB_DATA) OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# 100 runs of the five jobs are killed at seeded moments, resumed, and compared with unbroken ones.
faults: setup
	OMP_NUM_THREADS=1 $(BIN)/python tests/kills.py

# BENCH='--rows chat' measures one row again.
bench: setup
	SEQLAB_DATA=$(SEQLAB_DATA) $(BIN)/python -m benchmarks.speed $(BENCH)

bench-quick: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.speed --quick

docs: setup
	$(BIN)/python scripts/build_site.py

# It makes an environment of its own, so that nothing which only the tests need can hide a missing dependency.
wheel:
	$(PYTHON) scripts/check_wheel.py $(TORCH)

# After editing a notebook.
export: setup
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

# The tests on Colab's versions, with the widgets in the classic Notebook. Its torch brings gigabytes of CUDA.
COLAB_PYTHON ?= python3.13
COLAB := $(abspath $(VENV))-colab
COLAB_PIP := $(COLAB)/bin/pip --disable-pip-version-check

$(COLAB)/.before: scripts/colab.txt
	$(COLAB_PYTHON) -m venv --clear $(COLAB)
	$(COLAB_PIP) install --quiet --requirement $<
	$(COLAB_PIP) freeze > $@

$(COLAB)/.installed: $(COLAB)/.before settings.ini setup.py
	$(COLAB_PIP) install --quiet --editable .
	! $(COLAB_PIP) freeze | grep --invert-match --line-regexp --fixed-strings --file - $<
	@echo "Installing seqlab changed none of the $$(wc -l < $<) packages that were there."
	$(COLAB_PIP) install --quiet --requirement scripts/colab.txt --editable '.[dask,ctranslate2,bitsandbytes]' \
		pytest pytest-xdist hypothesis grimp playwright tensorboard 'notebook==6.5.*'
	$(COLAB_PIP) install --quiet --no-deps trl==1.20.0  # only its chat templates are read
	touch $@

test-colab: $(COLAB)/.installed
	PATH="$(COLAB)/bin:$$PATH" SEQLAB_DATA=$(SEQLAB_DATA) OMP_NUM_THREADS=1 $(COLAB)/bin/$(PYTEST)

screenshots: setup
	SEQLAB_DATA=$(SEQLAB_DATA) $(BIN)/python scripts/screenshots.py
