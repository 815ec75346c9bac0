PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv
READY := .venv/.installed

.PHONY: install lock demo test bench

install: $(READY)

# Any Python can install uv, which then finds or downloads the version in .python-version. The command runs outside
# the checkout because a pyenv shim fails where .python-version names a version that pyenv does not have.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.tools"
	.tools/bin/pip install --quiet uv

$(READY): pyproject.toml requirements.lock .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --requirements requirements.lock --editable .
	touch $@

lock: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --python-version $$(cat .python-version) \
		--extra onnx --extra litert --extra lidar --extra dev pyproject.toml --output-file requirements.lock

demo: $(READY)
	$(BIN)/pointnet train --data demo --log_dir demo/run --overwrite
	$(BIN)/pointnet evaluate --model_path demo/run --dump_dir demo/dump --visu
	@echo "Pictures: demo/run/curves.png demo/dump/examples.png demo/dump/confusion_matrix.png"

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

bench: $(READY)
	$(BIN)/python -m benchmarks.networks
