# Each target builds the environment it needs under .venv/.
PYTHON ?= python3
# Set JAX to a version to test against it; by default pip takes the newest that PYTHON allows.
JAX ?=
PYTEST_ARGS ?=
# Such as 2/8, for the second eighth of the full suite.
PART ?= 1/1
# Such as --only softmax, or --quick.
BENCH_ARGS ?=
NOTEBOOK_ARGS ?=
EXTRAS ?= examples,notebooks,test,lint

TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')$(if $(JAX),-jax$(JAX))
DEMO := .venv/demo-$(TAG)
DEV := .venv/dev-$(TAG)$(if $(findstring triton,$(EXTRAS)),-triton)
PUBLIC := .venv/public-$(TAG)
TRITON := JAX=0.11.2 EXTRAS=test,triton
PINS := $(if $(JAX),jax==$(JAX))

# Without bytecode, every process would compile JAX from source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-triton lint check-benchmarks bench public-models notebooks examples figures gpu env clean

demo: $(DEMO)/.ready
	$(DEMO)/bin/python examples/mnist.py

test: $(DEV)/.ready
	$(DEV)/bin/python -m pytest -q -n auto --dist worksteal $(PYTEST_ARGS)

test-full:
	$(MAKE) test PYTEST_ARGS="--full --part $(PART) $(PYTEST_ARGS)"

lint: $(DEV)/.ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# jax-triton needs its own JAX, and Triton's interpreter a process of its own.
test-triton:
	NEEDS_TRITON=1 $(MAKE) test $(TRITON) PYTEST_ARGS="tests/_triton/test_compile.py $(PYTEST_ARGS)"
	TRITON_INTERPRET=1 $(MAKE) test $(TRITON) PYTEST_ARGS=tests/_triton/test_values.py
	TRITON_INTERPRET=1 $(MAKE) check-benchmarks $(TRITON)

check-benchmarks: $(DEV)/.ready
	$(DEV)/bin/python -m benchmarks.check

bench: $(DEV)/.ready
	$(DEV)/bin/python -m benchmarks.speed $(BENCH_ARGS)

public-models: $(PUBLIC)/.ready
	$(PUBLIC)/bin/python -m benchmarks.public $(BENCH_ARGS)

notebooks: $(DEV)/.ready
	PATH="$(abspath $(DEV))/bin:$$PATH" $(DEV)/bin/python -m scripts.run_notebooks $(NOTEBOOK_ARGS)

# At a small size; the first run downloads 320 MB of weights.
examples: export JAX_SKIP_CUDA_CONSTRAINTS_CHECK = 1
examples: export PYTHONWARNINGS = error:jaxops.lean
examples: $(DEV)/.ready
	$(DEV)/bin/python -m examples.resnet --batch 2 --size 64 --repeats 1 --float64
	$(DEV)/bin/python -m examples.fine_tune README.md --lora 4 --batch 1 --length 16 --steps 1 --no-peaks
	$(DEV)/bin/python -m examples.distil README.md --teacher HuggingFaceTB/SmolLM2-135M-Instruct \
		--batch 1 --length 16 --steps 1 --only-train
	$(DEV)/bin/python -m examples.haiku_cnn

figures: $(DEV)/.ready
	for name in reference accuracy quantization memory tiles loops estimate budgets context meshes lean placed_ops transformer_ops gpu speed; do \
		$(DEV)/bin/python -m benchmarks.$$name --write || exit 1; \
	done

# With PYTHON's own packages, so it needs no network. Each part has a time limit, and all four run.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu:
	status=0; \
	$(PYTHON) -m jaxops tune --seconds 150 || status=1; \
	timeout 130 $(PYTHON) -m pytest -q -m gpu -n auto --maxprocesses 12 || status=1; \
	JAXOPS_TUNING=jaxops-tuning.json XLA_PYTHON_CLIENT_MEM_FRACTION=0.45 timeout 170 \
		$(PYTHON) -m benchmarks.memory --seconds 4 --only 'gpu: (GPT-2|Llama$$|ResNet)' || status=1; \
	timeout 100 $(PYTHON) -m benchmarks.on_card || status=1; \
	exit $$status

env: $(DEV)/.ready

clean:
	rm -rf .venv

# These packages ask for versions of JAX and of each other that conflict, so pip must not check.
$(PUBLIC)/.ready: pyproject.toml benchmarks/public/requirements.txt
	$(PYTHON) -m venv $(PUBLIC)
	$(PUBLIC)/bin/python -m pip install -q -e '.[examples,test,gpu-compiler]' jax==0.12.1
	$(PUBLIC)/bin/python -m pip install -q --no-deps -r benchmarks/public/requirements.txt
	touch $@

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
