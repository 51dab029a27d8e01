PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

# make demo IMAGES=my/photos
demo: $(VENV)/.installed
	$(BIN)/swiftta demo $(if $(IMAGES),--images "$(IMAGES)")

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The corruptions depend on OpenCV's desktop build, which needs libGL. A server without it gets the headless one.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -c "import cv2" 2>/dev/null || { \
		$(BIN)/pip uninstall --quiet --yes opencv-python && \
		$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless; }
	touch $@
