# Each target sets up what it needs in $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Pass OUT=notebooks to rewrite the committed notebooks.
OUT ?= build/notebooks
NOTEBOOKS ?= notebooks/*.ipynb
# The composed models of `make differential`, from the first seed up to the second.
SEEDS ?= 0-500
# Add `tpu` if your package index has libtpu.
COMPILERS ?= h100

.PHONY: demo test test-all test-tunix differential corpus lint notebooks benchmarks accelerators api install-check

demo: $(VENV)/.plot
	$(BIN)/python -m optax_accum.demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "not slow" --one-case $(ARGS)

test-all: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

test-tunix: $(VENV)/.test $(VENV)/.tunix
	$(BIN)/python -m pytest -q tests/test_docs.py -k tunix $(ARGS)

# JAX cannot differentiate a scan under its flag JAX_SCAN3, so that one is left out.
differential: $(VENV)/.test
	for on in 0 1; do \
		JAX_REMAT3=$$on JAX_CUSTOM_VJP3=$$on JAX_CUSTOM_JVP3=$$on \
		SEEDS=$(SEEDS) $(BIN)/python -m pytest -q -n auto --maxprocesses 8 \
			tests/jaxpr/test_differential.py -k composed $(ARGS) || exit; \
	done

corpus: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m corpus $(ARGS)

lint: $(VENV)/.lint $(VENV)/.plot
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter nbconvert --to notebook --execute \
		--ExecutePreprocessor.record_timing=False --output-dir $(OUT) $(NOTEBOOKS)

benchmarks: $(VENV)/.plot
	$(BIN)/python -m benchmarks $(ARGS)

# The compilers are large and load plugins into JAX, so they get an environment of their own.
accelerators:
	$(MAKE) $(COMPILERS:%=$(VENV)-accelerators/.compile-%) VENV=$(VENV)-accelerators
	$(VENV)-accelerators/bin/python -m benchmarks.accelerators --compilers $(COMPILERS) $(ARGS)

api: $(VENV)/.plot
	$(BIN)/python docs/build_api.py

# Runs the demo outside the checkout, installed from a wheel and from the committed HEAD.
install-check: $(VENV)/.plot
	set -e; tmp=$$(mktemp -d); trap 'rm -rf "$$tmp"' EXIT; \
	$(BIN)/pip wheel -q --no-deps -w "$$tmp" .; \
	$(BIN)/pip install -q --no-deps --target "$$tmp/wheel" "$$tmp"/*.whl; \
	$(BIN)/pip install -q --no-deps --target "$$tmp/git" "git+file://$(CURDIR)"; \
	export JAX_COMPILATION_CACHE_DIR="$$tmp/cache"; \
	for source in wheel git; do \
		test -f "$$tmp/$$source/optax_accum/py.typed"; \
		(cd "$$tmp/$$source" && "$(abspath $(BIN))/python" -m optax_accum.demo --updates 2); \
	done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Pass one: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# A stamp for each installed extra.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	@touch $@
