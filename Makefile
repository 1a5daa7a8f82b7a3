PYTHON ?= python3
BIN := .venv/bin
DENO := DENO_NO_UPDATE_CHECK=1 $(BIN)/deno
FRONT_END := codebrim_tools/report/templates/review/*.js

.PHONY: demo test test-gpu test-peers lint install

# `make demo` draws its own photos. `make demo DATA=PATH [OUT=RUN] [ARGS="--minutes 20"]` runs on yours.
demo: install
ifdef DATA
	$(BIN)/codebrim run "$$DATA" --out "$${OUT:-runs/$$(date +%Y%m%d-%H%M%S)}" $(ARGS)
else
	$(BIN)/codebrim demo $${OUT:+--out "$$OUT"} $(ARGS)
endif

test: install
	$(BIN)/python -m pytest -n 2 $(ARGS)

# The CUDA paths. Without a GPU this fails, where `make test` skips them.
test-gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no CUDA device')"
	$(BIN)/python -m pytest tests/gpu $(ARGS)

# Our exports against Datumaro and Label Studio's SDK, which are too heavy for `make test`.
test-peers: install
	$(BIN)/python -m pip install --quiet datumaro label-studio-sdk
	$(BIN)/python -m pytest tests/converters/test_peer_tools.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(DENO) lint --quiet --rules-include=no-undef,no-eval,no-console $(FRONT_END)
	$(DENO) fmt --quiet --check --line-width=120 $(FRONT_END)

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@
