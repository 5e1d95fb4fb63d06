# Each target builds the environment it needs under .venv/.
PYTHON ?= python3
# Set JAX to a version to test against it; by default pip takes the newest that PYTHON allows.
JAX ?=
PYTEST_ARGS ?=
EXTRAS ?= examples,test,lint

TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')$(if $(JAX),-jax$(JAX))
DEMO := .venv/demo-$(TAG)
DEV := .venv/dev-$(TAG)
PINS := $(if $(JAX),jax==$(JAX))

.PHONY: demo test test-full lint bench clean

demo: $(DEMO)/.ready
	$(DEMO)/bin/python examples/mnist.py

test: $(DEV)/.ready
	$(DEV)/bin/python -m pytest -q -n auto --dist worksteal $(PYTEST_ARGS)

test-full:
	$(MAKE) test PYTEST_ARGS="--full $(PYTEST_ARGS)"

lint: $(DEV)/.ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

bench: $(DEV)/.ready
	$(DEV)/bin/python -m benchmarks.accuracy --write
	$(DEV)/bin/python -m benchmarks.memory --write
	$(DEV)/bin/python -m benchmarks.gpu --write
	$(DEV)/bin/python -m benchmarks.reference --write

clean:
	rm -rf .venv

$(DEMO)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install -q --no-compile -e '.[demo]' $(PINS)
	touch $@

# XLA's GPU compiler has wheels for few platforms; without it, the tests that need it skip.
$(DEV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python -m pip install -q --no-compile -e '.[$(EXTRAS)]' $(PINS)
	version=$$($(DEV)/bin/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(DEV)/bin/python -m pip install -q jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version \
		nvidia-cuda-nvcc nvidia-cuda-nvdisasm || echo 'The GPU compiler is not available on this platform.'
	touch $@
