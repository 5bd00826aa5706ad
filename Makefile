PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGING := tests/project/test_packaging.py
# The tests start many interpreters, each of which would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-core test-frameworks test-packaging lint bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py $(if $(PHOTOS),"$$PHOTOS")

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q --numprocesses 3 --dist loadfile --ignore $(PACKAGING)

test-packaging: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(PACKAGING)

test-core: $(VENV)/.dev
	$(BIN)/python -m pytest -q --core --numprocesses 3 --dist loadfile

test-frameworks: $(VENV)/.dev
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile tests/cluster tests/frameworks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

# An old pip searches for hours for versions of boto3 and s3fs that go together.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# Random runs against torch's loader. CASES, SEED and FIRST choose which.
.PHONY: test-differential
test-differential: $(VENV)/.dev
	DIFFERENTIAL_CASES=$(or $(CASES),3000) DIFFERENTIAL_SEED=$(SEED) DIFFERENTIAL_FIRST=$(FIRST) \
		$(BIN)/python -m pytest -q tests/parity/test_differential.py -k many_runs

.PHONY: test-images
# IMAGES_FOLDER=path adds the files of a folder. native_checks.py names the tools that it needs.
test-images: $(VENV)/.dev
	IMAGES_CASES=$(or $(CASES),5000) $(BIN)/python -m pytest -q tests/images tests/cache/test_images.py
	$(BIN)/python -m tests.images.native_checks

$(VENV)/.demo $(VENV)/.dev: $(wildcard src/stoker/images/native/*)

# Heavy libraries, whose needs conflict with the dev extra's. TESTS chooses among the tests.
LIBRARIES ?= .venv-libraries
.PHONY: test-libraries
test-libraries: $(LIBRARIES)/.ready
	$(LIBRARIES)/bin/python -m pytest -q $(or $(TESTS),tests/libraries)

$(LIBRARIES)/bin/python:
	$(PYTHON) -m venv --upgrade-deps $(LIBRARIES)

$(LIBRARIES)/.ready: pyproject.toml $(wildcard tests/libraries/*.txt) | $(LIBRARIES)/bin/python
	$(LIBRARIES)/bin/python -m pip install --quiet --editable .
	$(LIBRARIES)/bin/python -m pip install --quiet --requirement tests/libraries/requirements.txt
	for release in $$(cat tests/libraries/releases.txt); do \
		$(LIBRARIES)/bin/python -m pip install --quiet --no-deps --upgrade \
			--target $(LIBRARIES)/releases/$$release $$release || exit; \
	done
	touch $@

# Windows' Python under Wine. QUICK=1 runs one test, and passes with a word if Wine cannot be had.
WINE_PYTHON := PYTHON=$(PYTHON) tests/windows/wine-python
ON_WINDOWS := $(addprefix tests/,parity checkpoint memory samplers scheduling readers)
.PHONY: test-windows
test-windows:
ifdef QUICK
	@if $(WINE_PYTHON) --set-up; then $(WINE_PYTHON) -m pytest -q tests/windows -k killed_worker; \
	else echo "Skipped the tests for Windows: its Python or Wine cannot be had here."; fi
else
	$(WINE_PYTHON) -m pytest -q tests/windows
	$(WINE_PYTHON) -m pytest -q --without-processes $(ON_WINDOWS) \
		--ignore tests/readers/test_remote.py --ignore tests/readers/test_labels.py \
		--deselect tests/readers/test_in_loaders.py::test_examples -k 'not outlive_the_thread'
endif

# The checks for a real GPU, then its benchmarks. CPU=1 runs them without one, and QUICK=1 briefly.
# An environment that has torch, torchvision and stoker is used as it is, so no network is needed.
HAS_PACKAGES = -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, \
	["stoker", "torchvision", "PIL"])))' 2>/dev/null
.PHONY: check-gpu
check-gpu:
	@if $(BIN)/python $(HAS_PACKAGES); then python=$(BIN)/python; \
	elif $(PYTHON) $(HAS_PACKAGES); then python=$(PYTHON); \
	else $(MAKE) $(VENV)/.gpu && python=$(BIN)/python; fi && \
	$$python -m benchmarks.check_gpu $(if $(CPU),--cpu) $(if $(QUICK),--quick)

$(VENV)/.gpu: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . torchvision pillow
	touch $@

# Jobs under torchrun, and leaks under a real memory limit where a cgroup can be made.
.PHONY: test-long-runs
test-long-runs: $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/long_runs
