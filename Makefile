# Needs Rust, Python 3.10 or newer and a C++ compiler. The rest is installed into .tools/.

PYTHON ?= python3
TARGET := $(or $(CARGO_TARGET_DIR),target)
STAGE := $(TARGET)/stage

# An example outside the workspace.
VARIANT := examples/new_variant
IN_VARIANT := --manifest-path $(VARIANT)/Cargo.toml --target-dir "$(TARGET)"

FUZZ_SECONDS ?= 600

VENV := .tools/venv
TOOLS := $(VENV)/installed
TORCH_VENV := .tools/torch
TORCH := $(TORCH_VENV)/installed
OLD_TRANSFORMERS := .tools/old-transformers
VLLM_VENV := .tools/vllm
NEW_VLLM := .tools/new-vllm
ENGINE_VLLM ?= .tools/vllm-for-hopper.tar.xz
PEERS := .tools/staged

# The runtime looks for NVRTC in the active Python environment, after NIBBLE_MOE_NVRTC.
export VIRTUAL_ENV := $(abspath $(VENV))

.PHONY: demo test lint test-kernels test-python test-candle test-wheel test-packages
.PHONY: test-old-transformers test-vllm snapshots python-stage bench-stage engine-stage gpu-stage
.PHONY: fuzz-parsers sanitize surface release-surface test-gpu test-nvrtc test-granite
.DELETE_ON_ERROR:

# Declares a layer, compiles its kernels, and runs a checkpoint's block through it.
demo: $(TOOLS)
	cargo build --locked --bin nibble-moe --example demo
	@cat examples/demo/gpt_oss.moe
	"$(TARGET)/debug/nibble-moe" emit examples/demo/gpt_oss.moe \
		--shape 288,96,8,4 --arch sm_90a --format cubin --out "$(TARGET)/demo"
	"$(TARGET)/debug/examples/demo"

# The linters and every Rust test. Those that need a GPU are reported as ignored without one.
test: lint
	cargo test --locked
	cargo test $(IN_VARIANT)
	cargo run $(IN_VARIANT)

lint: $(TOOLS) $(VARIANT)/Cargo.lock tests/fuzz/Cargo.lock
	cargo fmt --all --check
	cargo fmt --check --manifest-path $(VARIANT)/Cargo.toml
	cargo fmt --check --manifest-path examples/ahead_of_time/Cargo.toml
	cargo fmt --check --manifest-path tests/fuzz/Cargo.toml
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy $(IN_VARIANT) --all-targets -- -D warnings
	cargo doc $(IN_VARIANT) --no-deps --lib
	cargo clippy --manifest-path tests/fuzz/Cargo.toml --target-dir "$(TARGET)" -- -D warnings
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check

KERNEL_CHECKS = NVDISASM="$$(echo "$(VIRTUAL_ENV)"/lib/*/site-packages/nvidia/cu13/bin/nvdisasm)" \
	cargo test --locked -p nibble-moe-kernel-checks
SAMPLE_VARIANT := gpt_oss_120b

# Runs the generated kernels on the CPU, and checks their machine code. Needs no GPU.
# The architectures in SAMPLED_ARCHS get one variant, in place of all.
test-kernels: $(TOOLS)
	$(KERNEL_CHECKS) -- $(addprefix --skip no_faults::,$(SAMPLED_ARCHS))
ifdef SAMPLED_ARCHS
	NIBBLE_MOE_TEST_VARIANT=$(SAMPLE_VARIANT) $(KERNEL_CHECKS) --test machine_code -- $(SAMPLED_ARCHS)
endif

# One variant's machine code for Hopper under each NVRTC that is accepted, or those in NVRTC_WHEELS.
# An empty NVRTC_VARIANT takes every variant.
NVRTC_WHEELS ?= $(file < .ci/nvrtc.txt)
NVRTC_VARIANT ?= $(SAMPLE_VARIANT)
test-nvrtc: $(TOOLS)
	set -e; for wheel in $(strip $(NVRTC_WHEELS)); do \
		folder="$(abspath .tools/nvrtc)/$${wheel#*==}"; \
		[ -d "$$folder" ] || $(VENV)/bin/pip install --quiet --target "$$folder" $$wheel; \
		NIBBLE_MOE_NVRTC="$$(echo "$$folder"/nvidia/*/lib)" NIBBLE_MOE_TEST_VARIANT=$(NVRTC_VARIANT) \
			$(KERNEL_CHECKS) --test machine_code sm_90a; \
	done

# Fuzzes the readers of declarations, checkpoints, tuning files and bundles, or those named in
# FUZZ_TARGETS. Needs `cargo install --locked cargo-fuzz`.
fuzz-parsers: tests/fuzz/Cargo.lock
	tests/fuzz/run $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# The Python package's types and tests. Apart from `test`, since torch is a 5 GB install.
test-python: $(TORCH) python-stage
	$(TORCH_VENV)/bin/mypy
	PYTHONPATH="$(STAGE)/python" $(TORCH_VENV)/bin/pytest

# The oldest transformers that we support. It hides the newer Hub client and its pytest plugin.
test-old-transformers: $(OLD_TRANSFORMERS)/installed python-stage
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH="$(STAGE)/python:$(OLD_TRANSFORMERS)" \
		$(TORCH_VENV)/bin/pytest python/tests/test_*transformers.py

# A released model, as it is and in three formats. It downloads 2.7 GB.
test-granite: $(TORCH) python-stage
	PYTHONPATH="$(STAGE)/python" $(TORCH_VENV)/bin/python bench/granite.py

# The plugin in whole engines on the CPU, under both releases of vLLM. vLLM is a 9 GB install, and
# this needs Python 3.11. VLLM_TESTS= adds the slow tests, one of which downloads 2.7 GB.
VLLM_TESTS ?= -m "not slow"
test-vllm: $(VLLM_VENV)/installed $(NEW_VLLM)/installed python-stage
	PYTHONPATH="$(STAGE)/python" $(VLLM_VENV)/bin/pytest python/vllm_tests $(VLLM_TESTS)
	PYTHONPATH="$(STAGE)/python:$(NEW_VLLM)" $(VLLM_VENV)/bin/pytest python/vllm_tests $(VLLM_TESTS)

python-stage:
	cargo build --locked -p nibble-moe-python
	$(call python-package,debug,$(STAGE)/python)

# The candle crate on the CPU, and its example. Apart from `test`, since candle is slow to build.
test-candle:
	cargo test --locked -p nibble-moe-candle --test modules
	cargo test --locked -p nibble-moe-surface -- --ignored
	cargo run --locked -p nibble-moe-candle --example block -- tests/fixtures/mxfp4_gpt_oss

# Packages every published crate. Then, outside the checkout, installs the last commit's command,
# builds a new crate on it by git URL, and runs a checkpoint with each.
test-packages: $(TOOLS)
	CARGO_TARGET_DIR="$(abspath $(TARGET))/packages" .ci/test_packages

# Installs the last commit's Python package in three ways, outside the checkout, and runs each.
test-wheel: $(TORCH)
	CARGO_TARGET_DIR="$(abspath $(TARGET))" .ci/test_wheel "$(abspath $(TORCH_VENV))"

# Every test that uses a GPU, in Rust, C and Python. It fails if there is none.
test-gpu: $(TOOLS) $(TORCH) gpu-stage
	PYTHON="$(TORCH_VENV)/bin/python" "$(STAGE)/gpu/run"

# compute-sanitizer's four tools on both main loops and on dispatch. Needs a GPU and the CUDA toolkit.
sanitize: $(TOOLS)
	cargo build --locked --bin nibble-moe
	.ci/sanitize "$(TARGET)/debug/nibble-moe" "$(TARGET)/sanitize" \
		"$$(cargo test --locked --test gpu --no-run 2>&1 | sed -n 's/^ *Executable .*(\(.*\))$$/\1/p')"

# Rewrites every snapshot, kernels_generated/ among them.
snapshots: $(TOOLS) $(VARIANT)/Cargo.lock
	INSTA_UPDATE=always TRYBUILD=overwrite cargo test --locked
	INSTA_UPDATE=always cargo test $(IN_VARIANT)

# Rewrites the listings of the public surface. docs/stability.md says what may change in them.
surface: $(TORCH) python-stage
	UPDATE_EXPECT=1 cargo test --locked -p nibble-moe-surface -- --include-ignored --skip declarations --skip released
	UPDATE_EXPECT=1 cargo test --locked -p nibble-moe-c --test header
	UPDATE_EXPECT=1 PYTHONPATH="$(STAGE)/python" $(TORCH_VENV)/bin/pytest python/tests/test_surface.py

# At a release: the names that are listed now may no longer go without an upgrade step.
release-surface: surface
	NIBBLE_MOE_RELEASE=1 cargo test --locked -p nibble-moe-surface released

# The Python package and the peers, for the benchmark on a machine with no Rust and no network.
# BENCH_PEERS names the peers to add, in place of all. Those that are staged already are kept.
bench-stage: $(TOOLS)
	$(VENV)/bin/python bench/stage.py $(PEERS) $(if $(BENCH_PEERS),--peers $(BENCH_PEERS))
	cargo build --locked --release -p nibble-moe-python
	rm -rf "$(STAGE)/bench"
	$(call python-package,release,$(STAGE)/bench)
	cp -R $(PEERS)/. "$(STAGE)/bench"

# The same for the comparison of whole vLLM engines.
engine-stage: $(ENGINE_VLLM)
	cargo build --locked --release -p nibble-moe-python
	rm -rf "$(STAGE)/engine"
	$(call python-package,release,$(STAGE)/engine)
	cp bench/engine/run bench/engine/*.py "$(STAGE)/engine"
	cp $< "$(STAGE)/engine/vllm.tar.xz"

.tools/vllm-for-hopper.tar.xz: $(addprefix bench/engine/,wheels.txt stage_vllm.py hopper_code.py) | $(TOOLS)
	$(VENV)/bin/pip install --quiet zstandard==0.26.0
	$(VENV)/bin/python bench/engine/stage_vllm.py $@

# The command and the tests that use a GPU, for a machine with no Rust. See .ci/stage_gpu.py.
gpu-stage: python-stage $(VARIANT)/Cargo.lock
	$(PYTHON) .ci/stage_gpu.py "$(STAGE)/gpu" "$(STAGE)/python" $(IN_VARIANT)

# An importable nibble_moe from the build of profile $1, in the folder $2.
define python-package
rm -rf "$2/nibble_moe" && mkdir -p "$2" && cp -R python/nibble_moe "$2"
cp "$(TARGET)/$1/libnibble_moe_native.so" "$2/nibble_moe/_native.abi3.so"
endef

# These crates take the workspace's versions, so that nothing is fetched or built twice.
$(VARIANT)/Cargo.lock tests/fuzz/Cargo.lock: Cargo.lock
	cp $< $@

$(TOOLS): .ci/tools.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

$(TORCH): .ci/torch.txt
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install --quiet --no-compile --no-cache-dir --requirement $<
	touch $@

$(OLD_TRANSFORMERS)/installed: .ci/old-transformers.txt | $(TORCH)
	$(TORCH_VENV)/bin/pip install --quiet --no-compile --upgrade --target $(@D) --requirement $<
	touch $@

$(VLLM_VENV)/installed: .ci/vllm.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --no-compile --no-cache-dir --requirement $<
	touch $@

$(NEW_VLLM)/installed: .ci/new-vllm.txt | $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) --requirement $<
	touch $@
