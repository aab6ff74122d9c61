PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# Modules are compiled when first used, not on installing. Each new process would repeat that.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo paper check test lint bench gpu

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev,hub,images,text]'
	touch $@

demo: $(READY)
	$(BIN)/fugas compare quickstart --out runs/quickstart

# The FUGAS paper's four CIFAR-10 columns. SIZE is small, short, or cifar10-iid for the full size.
SIZE ?= small
paper: $(READY)
	set -e; for split in iid dirichlet; do for leavers in 0 0,1; do \
	  $(BIN)/fugas compare paper-$(SIZE) --out runs/paper-$(SIZE)/$$split-$$leavers \
	    --set data.split=$$split --set forget=$$leavers $(ARGS); done; done
	$(BIN)/fugas report runs/paper-$(SIZE)/*-0* --out runs/paper-$(SIZE)/table

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m 'not slow and not flower' $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pfl's own environment. It borrows torch from ours, so that the kernels are the same.
.venv-pfl/.installed: $(READY)
	$(PYTHON) -m venv .venv-pfl
	.venv-pfl/bin/pip install --quiet pfl==0.6.0
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo .venv-pfl/lib/python*/site-packages)/torch.pth
	touch $@

bench: .venv-pfl/.installed
	@$(BIN)/python -m benchmarks $(if $(DATA),--data '$(DATA)') $(if $(ONLY),--only $(ONLY))

gpu: $(READY)
	@$(BIN)/python -m benchmarks.gpu $(if $(ONLY),--only $(ONLY))
