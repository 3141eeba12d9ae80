PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
SEQLAB_DATA ?= $(wildcard $(abspath ../shared/data))
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup demo test lint exports notebooks pytest faults export docs bench bench-quick

setup: $(VENV)/.installed

# One test reads a corpus with sil-machine, which is kept apart, as its requirements would downgrade others.
$(VENV)/.installed: settings.ini setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python scripts/install_torch.py $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/sil-machine sil-machine==1.9.3 'charset-normalizer<3'
	touch $@

demo: setup
	$(BIN)/seqlab demo

test: lint exports notebooks pytest bench-quick

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

exports: setup
	$(BIN)/python scripts/check_exports.py

# nbdev_test passes when it finds no notebook, and shares state between notebooks under one worker.
notebooks: setup
	test -n "$$(find nbs -name '*.ipynb')"
	SEQLAB_QUICK=1 SEQLAB_DATA=$(SEQLAB_DATA) OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n_workers 2

pytest: setup
	SEQLAB_DATA=$(SEQLAB_DATA) OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

# 100 runs of the five jobs are killed at seeded moments, resumed, and compared with unbroken ones.
faults: setup
	OMP_NUM_THREADS=1 $(BIN)/python tests/kills.py

# Over an hour on two cores. BENCH='--rows chat' measures one row again.
bench: setup
	SEQLAB_DATA=$(SEQLAB_DATA) $(BIN)/python -m benchmarks.speed $(BENCH)

bench-quick: setup
	$(BIN)/python -m benchmarks.speed --quick

docs: setup
	$(BIN)/python scripts/build_site.py

# After editing a notebook.
export: setup
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

# The widgets on Colab's versions. Only Jupyter is installed anew: the rest is shared with $(VENV).
CLASSIC := $(VENV)-classic
PURELIB := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.PHONY: test-classic screenshots

$(CLASSIC)/.installed: | setup
	$(BIN)/python -m venv --clear $(CLASSIC)
	$(CLASSIC)/bin/pip install --quiet 'notebook==6.5.*' ipykernel==6.17.1 ipywidgets==7.7.1 ipython==7.34.0
	echo "import site; site.addsitedir('$$($(BIN)/python $(PURELIB))')" > "$$($(CLASSIC)/bin/python $(PURELIB))/shared.pth"
	touch $@

test-classic: $(CLASSIC)/.installed
	CI=true SEQLAB_DATA=$(SEQLAB_DATA) OMP_NUM_THREADS=1 $(CLASSIC)/bin/python -m pytest --quiet tests/browser tests/test_widget*.py

screenshots: setup
	SEQLAB_DATA=$(SEQLAB_DATA) $(BIN)/python scripts/screenshots.py
