PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt $(PIP_FLAGS)
OUT ?= runs
SEED ?= 0

.PHONY: install sandbox browser demo demo-shell demo-glm demo-pipeline demo-effort demo-agent demo-gpt2 demo-reasoning-gym demo-textarena demo-distill demo-repair test test-slow lint bench gpu-check

install: $(VENV)/.installed

demo: install
	$(BIN)/python examples/records/make_data.py
	$(BIN)/temper train examples/records/recipe.toml --out $(OUT)/records seed=$(SEED) $(ARGS)

demo-shell: install sandbox
	$(BIN)/python examples/shell/make_data.py
	$(BIN)/temper train examples/shell/sft.toml --out $(OUT)/shell-sft seed=$(SEED)
	$(BIN)/temper train examples/shell/rl.toml --out $(OUT)/shell-rl seed=$(SEED) model=$(abspath $(OUT))/shell-sft/final $(ARGS)

demo-glm: install
	$(BIN)/python examples/glm/make_data.py $(TEXT)
	PATH="$(abspath $(BIN)):$$PATH" sh examples/glm/run.sh $(OUT)/glm $(SEED)

demo-pipeline demo-effort demo-agent demo-gpt2: demo-%: install
	$(BIN)/python examples/$*/make_data.py
	$(BIN)/temper train examples/$*/recipe.toml --out $(OUT)/$* seed=$(SEED) $(ARGS)

demo-agent: sandbox

SMOL := HuggingFaceTB/SmolLM2-135M-Instruct

demo-reasoning-gym: install
	$(PIP) reasoning-gym==0.1.25
	$(BIN)/python examples/reasoning-gym/make_data.py
	$(BIN)/temper train examples/reasoning-gym/recipe.toml --out $(OUT)/reasoning-gym seed=$(SEED) $(ARGS)
	$(BIN)/temper eval $(OUT)/reasoning-gym/final --suites $(OUT)/reasoning-gym --baseline $(SMOL)

demo-textarena: install
	$(PIP) textarena==0.7.4
	$(BIN)/temper train examples/textarena/recipe.toml --out $(OUT)/textarena seed=$(SEED) $(ARGS)
	$(BIN)/temper eval $(OUT)/textarena/final --suites $(OUT)/textarena --baseline $(SMOL) --output $(OUT)/textarena-games.jsonl
	$(BIN)/python examples/textarena/compaction.py $(OUT)/textarena $(OUT)/textarena-games.jsonl

demo-distill: install
	$(BIN)/temper train examples/distill/recipe.toml --out $(OUT)/distill seed=$(SEED) $(ARGS)
	$(BIN)/python examples/distill/kl.py $(OUT)/distill

# The easiest tasks that synthesis makes: one wrong operator or condition, with its line quoted.
EASY := hint=line 'operators=["operator","condition"]' combined=0 spread=0 missing=0

demo-repair: install sandbox
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --no-deps --no-binary toolz,boltons --dest examples/repair/sources toolz==1.0.0 boltons==24.0.0
	$(BIN)/temper env synth examples/repair/sources/*.tar.gz --out examples/repair/tasks --tasks 190 --holdout 0.3 $(addprefix --set repair.,$(EASY))
	$(BIN)/python examples/repair/make_data.py
	$(BIN)/temper train examples/repair/sft.toml --out $(OUT)/repair-sft seed=$(SEED)
	$(BIN)/temper train examples/repair/rl.toml --out $(OUT)/repair-rl seed=$(SEED) model=$(abspath $(OUT))/repair-sft/final $(ARGS)
	$(BIN)/temper eval $(OUT)/repair-rl/final --suites $(OUT)/repair-rl --baseline $(OUT)/repair-sft/final --samples 4

sandbox:
	sh scripts/install-bubblewrap.sh

browser: sandbox
	sh scripts/install-chromium.sh

test: $(VENV)/.dev sandbox browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow:
	$(MAKE) test ARGS="-m slow $(ARGS)"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	@test -f "benchmarks/$(NAME).py" || { echo "NAME is one of: $(basename $(notdir $(wildcard benchmarks/*.py)))" >&2; exit 2; }
	@$(BIN)/python benchmarks/$(NAME).py $(ARGS)

# It takes the environment that there is, so that a machine with torch and no network can run it.
gpu-check:
	@sh scripts/gpu-check.sh $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/.dev)),$(BIN)/python,$(PYTHON)) $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Temper needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# TORCH_INDEX names a package index with a smaller build of torch, such as PyTorch's for CPUs.
$(VENV)/.installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*.* csrc/*/*) | $(BIN)/python
	@echo "Installing Temper in $(VENV) and building its kernels. This takes a minute or two." >&2
	$(PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch
	$(PIP) --editable .
	@touch $@

# The tests use the chat templates and rewards that trl and verl ship, and need none of their requirements.
$(VENV)/.dev: $(VENV)/.installed
	$(PIP) $(shell $(PYTHON) -c 'import tomllib; print(*map(repr, tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["dev"]))')
	$(PIP) --no-deps trl verl
	@touch $@
