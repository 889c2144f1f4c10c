# make serve [MODEL=path-or-name] [ARGS="--half --port 9000"]
# make test [ARGS="-k video"]

PYTHON ?= python3
VENV ?= .venv
COMMA := ,

# The newest CUDA that the driver runs. CUDA 13 has dropped the cards before Turing (compute capability 7.5).
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9][0-9]*\).*/\1/p')
OLD_CARD := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '/^[0-9]/ && $$1 < 7.5')
ifneq ($(filter 9 10 11,$(DRIVER_CUDA)),)
$(warning This NVIDIA driver is too old for CUDA 12, so darkserve will use the CPU. Update it to 525 or later)
else ifneq ($(DRIVER_CUDA),)
EXTRA ?= $(if $(OLD_CARD)$(filter 12,$(DRIVER_CUDA)),cuda12,cuda13)
endif

INSTALLED := $(VENV)/installed-$(or $(EXTRA),cpu)

.PHONY: serve test lint install install-dev lock

serve: install
	$(VENV)/bin/darkserve serve $(if $(MODEL),"$(patsubst ~/%,$(HOME)/%,$(MODEL))") $(ARGS)

test: install-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

install: $(INSTALLED)

install-dev: $(INSTALLED)-dev

# The versions that the Docker image installs.
lock: install-dev
	$(VENV)/bin/uv pip compile pyproject.toml --extra cuda12 --extra video --extra heif --extra mqtt --quiet --upgrade \
		--python-version 3.13 --python-platform x86_64-manylinux_2_36 --no-annotate \
		--custom-compile-command "make lock" --output-file constraints.txt

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "darkserve needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable ".$(if $(EXTRA),[$(EXTRA)])"
	@touch $@

$(INSTALLED)-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable ".[dev,video,heif$(if $(EXTRA),$(COMMA)$(EXTRA))]"
	@touch $@ $(INSTALLED)
