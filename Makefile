PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test lint bench

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev,hub,text]'
	touch $@

demo: $(READY)
	$(BIN)/fugas compare quickstart --methods retrain,fugas-undo,fugas --out runs/quickstart

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	@$(BIN)/python -m benchmarks $(if $(DATA),--data '$(DATA)')
