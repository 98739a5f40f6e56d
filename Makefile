PYTHON ?= python3
READY := .venv/.installed

.PHONY: demo test lint

demo: $(READY)
	.venv/bin/packmul run HuggingFaceTB/SmolLM2-135M-Instruct --format int4 \
		--prompt "What is the capital of France?"

test: $(READY)
	.venv/bin/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[dev]'
	touch $@
