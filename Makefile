# Each target makes the environment that it needs, under .venv/.
PYTHON ?= python3
DEV := .venv/dev/bin

.PHONY: test test-all lint demo bench docs

test: .venv/dev/ready
	$(DEV)/pytest -n auto --dist loadfile $(ARGS)

# Also the public test sets, pretrained models, and comparisons with TensorFlow and PyTorch.
test-all: .venv/peers/ready
	.venv/peers/bin/pytest -n auto --dist loadfile -m "" $(ARGS)

lint: .venv/dev/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/pyright --pythonpath $(DEV)/python

demo: .venv/examples/ready
	.venv/examples/bin/python examples/train_digits.py

bench: .venv/peers/ready
	.venv/peers/bin/python -m benchmarks $(ARGS)

docs: .venv/docs/ready
	.venv/docs/bin/mkdocs build --strict

# On a GPU, name JAX's CUDA build: make bench WITH='"jax[cuda13]"'
.venv/peers/ready: EXTRAS = dev,bench
.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --quiet --editable ".[$(or $(EXTRAS),$*)]" $(WITH)
	touch $@
