# `make demo` and `make test` each do all the set-up that they need, in .venv.

PYTHON ?= python3
BIN := .venv/bin

# pip is told not to compile the 30,000 installed modules, which would take minutes. Python compiles the few
# thousand that lcm uses as it imports them, and must be allowed to keep the result.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable
COMPILE := $(BIN)/python -W ignore -c 'import timm, torch_geometric, transformers.modeling_utils'

.PHONY: demo test lint bundle results

demo: .venv/.models
	$(BIN)/lcm predict hf:llama --device h100 --dtype bf16 --seq 4096 --train --optimizer adamw_fused
	$(BIN)/lcm predict timm:resnet50 --device rtx4090 --batch 1024 --autocast fp16
	@printf '\nOn a local device, lcm measures where its interval is too wide. A repeated query measures nothing.\n\n'
	$(BIN)/lcm predict timm:resnet18 --device $(LOCAL) --batch 8 --tolerance 0.1

LOCAL = $(shell $(BIN)/python -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# It needs the labels that `lcm import` wrote. Run again after a kill, it goes on where it stopped.
DATA ?= $(shell $(BIN)/python -c 'from lcm.datasets.cache import default_folder; print(default_folder())')

bundle: .venv/.models
	rm -rf build/bundle
	$(BIN)/lcm train --data '$(DATA)' --store data/measurements --store data/runs --jobs 2 --out build/bundle
	cp build/bundle/bundle.json build/bundle/weights.safetensors lcm/model/shipped/
	$(BIN)/python benchmarks/results.py

# Writes docs/results.md. `make results RERUN='speed search'` first runs those benchmarks and records them.
results: .venv/.models
	$(BIN)/python benchmarks/results.py $(RERUN)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lcm needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.models: pyproject.toml | $(BIN)/python
	@echo "Installing lcm and torch in .venv. The first time, this takes a few minutes."
	$(INSTALL) '.[models]'
	$(COMPILE)
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	@echo "Installing lcm, torch and the test tools in .venv. The first time, this takes a few minutes."
	$(INSTALL) '.[models,ray,dev]'
	$(COMPILE)
	@touch $@ .venv/.models
