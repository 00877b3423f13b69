# Every target sets up .venv first. Pass options on with ARGS, as in: make report ARGS="raft-split --profile full"
PYTHON ?= python3
BENCH ?= method report diagnose lines tune jobs rehearse explain
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report lab test two-gpus lint bench

report: $(READY)
	$(BIN)/scalelab report $(ARGS)

lab: $(READY)
	$(BIN)/jupyter lab --notebook-dir=notebooks $(ARGS)

# Without the tests that are marked slow, unless TESTS=all.
test: $(READY)
	$(BIN)/pytest $(if $(filter all,$(TESTS)),,-m "not slow") $(ARGS)

# For the owner of two GPUs: every test that needs a GPU, then each study once. docs/method.md says what is at stake.
two-gpus: $(READY)
	@$(BIN)/python -c 'import sys, torch; sys.exit((n := torch.cuda.device_count()) < 2 and f"This needs two GPUs, and torch sees {n}.")'
	$(BIN)/pytest -m gpu $(ARGS)
	$(BIN)/scalelab measure --profile smoke --fresh --out results/two-gpus

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(READY)
	for each in $(BENCH); do $(BIN)/python benchmarks/$$each.py $(ARGS) || missed=1; done; test -z "$$missed"

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "scalelab needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
