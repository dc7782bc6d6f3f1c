PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/release
BIN := $(VENV)/bin
# Three files at a time, since many tests spend most of theirs waiting.
JOBS ?= 3
PYTEST := $(BIN)/pytest -q -n $(JOBS) --dist loadfile
SEEDS ?= 100000
RUNS ?= 100
PAUSE ?= 8
FUZZ_SECONDS ?= 60
WAYS ?= wheel,sdist,git
NATIVE := $(shell find native -type f)
CXX_FILES := $(filter %.c %.h %.cpp %.hpp,$(NATIVE)) $(wildcard tests/support/libcuda/*)
SANITIZED ?= $(addprefix tests/,native/protocol core abi/urma obmm capture store \
  system/security/test_wire.py hostdev/test_packets.py nic/test_frames.py sim/test_packet_mode.py \
  $(foreach subject,links switching failover transports trunks,fabric/test_$(subject).py))
EMULATED ?= tests/native/protocol
RELEASE := 08d466b
RELEASE_VENV := build/softub-$(RELEASE)
VLLM_VENV := build/vllm
NEEDS_VLLM := $(if $(SOFTUB_TEST_VLLM),,$(VLLM_VENV)/ready)
WITH_VLLM := SOFTUB_TEST_VLLM="$${SOFTUB_TEST_VLLM:-$(abspath $(VLLM_VENV))/bin/python}"

# Each test process would otherwise compile the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-torch test-torch-ends test-model test-ray test-mooncake test-nixl test-vllm test-engines test-sglang test-browser test-wireshark test-cuda test-upgrade upgrade-setup test-install test-aarch64 storms chaos pause-matrix soak fuzz dist bench setup stub lint tidy format sanitize sanitize-setup tsan clean

demo: setup
	$(BIN)/softub demo

test: setup
	$(PYTEST) -m "not slow"

test-slow: setup
	APT_OPTIONS=--no-install-recommends scripts/install-system-packages systemd
	$(PYTEST) -m slow

# Apart, because torch takes longer to install than the other tests take to run.
test-torch: setup
	scripts/install-etcd
	$(BIN)/pip install -q torch==2.13.0 ray==2.61.0 expecttest==0.3.0
	$(BIN)/pytest -q tests/core/test_buffers.py tests/system/test_documented_names.py
	$(BIN)/pytest -q tests/core/window tests/connectors/test_weights.py -k torch
	SOFTUB_TEST_TORCH=1 $(PYTEST) tests/pytorch tests/accelerator/test_checkpoints.py

# The backend on the oldest and the newest torch that it supports.
test-torch-ends: setup
	$(BIN)/pip install -q expecttest==0.3.0
	set -e; for version in 2.9.1 2.14.1; do \
	  test -d build/torch-$$version || $(BIN)/pip install -q --target build/torch-$$version torch==$$version; \
	  PYTHONPATH=$(abspath build)/torch-$$version SOFTUB_TEST_TORCH=1 $(PYTEST) \
	    $(patsubst %,tests/pytorch/test_%.py,torch_suite collectives dispatcher failures training); \
	done

# Apart for the same reason. It downloads distilbert/distilgpt2.
test-model: setup
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q transformers==5.27.1
	SOFTUB_TEST_MODEL=1 $(BIN)/pytest -q tests/kv/test_model.py

# Apart for the same reason.
test-ray: setup
	$(BIN)/pip install -q torch==2.13.0 ray==2.61.0
	SOFTUB_TEST_RAY=1 $(PYTEST) tests/connectors/test_ray.py tests/accelerator/test_ray.py \
	  tests/sim/test_sweep_ray.py tests/connectors/nixl/test_under_ray.py

# Apart for the same reason. It needs root, to keep Mooncake in a network namespace.
test-mooncake: setup
	scripts/install-system-packages libibverbs1 libnuma1 libcurl4
	$(BIN)/pip install -q mooncake-transfer-engine-non-cuda==0.3.13.post1
	SOFTUB_TEST_MOONCAKE=1 $(BIN)/pytest -q tests/transfer/test_like_mooncake.py \
	  tests/connectors/mooncake/test_like_mooncakes_store.py

# The same for NIXL. Its packages would bring torch, which it does not need.
test-nixl: setup build/nixl/ready
	SOFTUB_TEST_NIXL=$(abspath build/nixl) $(BIN)/pytest -q tests/connectors/nixl/test_like_nixl.py

build/nixl/ready: | $(VENV)/ready
	$(BIN)/pip install -q --no-deps --upgrade --target $(@D) nixl==1.6.0 nixl-cu12==1.6.0
	touch $@

# Real `vllm serve` on the CPU, in network namespaces, which need root. It downloads
# distilbert/distilgpt2. SOFTUB_TEST_VLLM may name a Python that has vLLM. ARGS go to pytest.
test-vllm: setup $(NEEDS_VLLM)
	scripts/install-etcd
	$(WITH_VLLM) $(BIN)/pytest -q tests/connectors/vllm $(ARGS)

# SGLang's own classes, with no server. They take what else they import from vLLM's environment.
test-sglang: setup $(NEEDS_VLLM) build/sglang/ready
	$(WITH_VLLM) SOFTUB_TEST_SGLANG=$(abspath build/sglang) $(BIN)/pytest -q tests/connectors/sglang

build/sglang/ready: | $(VENV)/ready
	$(BIN)/pip install -q --no-deps --no-compile --upgrade --target $(@D) \
	  sglang==1.0.1 meteorjson==3.13.0 triton==3.9.0
	touch $@

# SGLang's and LMCache's storage classes, in a network namespace. They borrow vLLM's packages.
test-engines: setup build/engines/ready $(if $(SOFTUB_TEST_VLLM),,$(VLLM_VENV)/ready)
	packages=$$("$${SOFTUB_TEST_VLLM:-$(VLLM_VENV)/bin/python}" -c \
	  'import sysconfig; print(sysconfig.get_path("purelib"))') && \
	SOFTUB_TEST_ENGINES=1 DO_NOT_TRACK=1 PYTHONPATH="$(abspath build/engines):$$packages" \
	  unshare --net sh -c 'ip link set lo up && $(BIN)/pytest -q tests/connectors/engines $(ARGS)'

build/engines/ready: | $(VENV)/ready
	$(BIN)/pip install -q --no-deps --no-compile --upgrade --target build/engines \
	  sglang==1.0.1 gguf meteorjson lmcache==0.5.7.post1 aiofile aiofiles caio sortedcontainers
	touch $@

$(VLLM_VENV)/ready: scripts/install-vllm | $(VENV)/ready
	scripts/install-vllm $(abspath $(VLLM_VENV)) $(BIN)/python
	touch $@

# Apart for the same reason. The browser is Debian's, and Playwright only drives it.
test-browser: setup
	APT_OPTIONS=--no-install-recommends scripts/install-system-packages chromium-headless-shell
	$(BIN)/pip install -q playwright
	SOFTUB_TEST_BROWSER=chromium-headless-shell $(BIN)/pytest -q tests/sim/test_report_browser.py

# Apart for the same reason. It needs root, to capture in a network namespace of its own.
test-wireshark: setup
	APT_OPTIONS=--no-install-recommends scripts/install-system-packages tshark
	SOFTUB_TEST_TSHARK=1 $(BIN)/pytest -q tests/capture tests/nic/test_capture.py -k dissector

# On a machine with a GPU, with the packages that PYTHON has. ARGS go to the benchmark.
test-cuda:
	scripts/test-cuda $(PYTHON) $(ARGS)

# What the first release stored or left running. SOFTUB_TEST_RELEASE may name a Python that has it.
test-upgrade: setup $(if $(SOFTUB_TEST_RELEASE),,upgrade-setup)
	scripts/install-etcd
	$(BIN)/pip install -q torch==2.13.0
	SOFTUB_TEST_RELEASE="$${SOFTUB_TEST_RELEASE:-$(abspath $(RELEASE_VENV))/bin/python}" \
	  $(PYTEST) --dist load tests/system/upgrade

upgrade-setup: $(RELEASE_VENV)/ready

$(RELEASE_VENV)/ready: scripts/build-release | $(VENV)/ready
	scripts/build-release $(RELEASE) $(abspath $(RELEASE_VENV)) $(BIN)/python
	touch $@

# Random fabrics, programs and faults in virtual time. SEED=N replays one, and tells its story.
storms: setup
	PYTHONPATH=tests $(BIN)/python -m system.storms $(if $(SEED),--replay $(SEED),--count $(SEEDS))

# Seeded pauses, kills, partitions and delays on real processes. SEED=N repeats one, and keeps its
# history. Both need root.
CHAOS = PYTHONPATH=tests $(BIN)/python -m system.chaos $(if $(WORKLOAD),--workload $(WORKLOAD)) $(ARGS)

chaos: setup
	scripts/install-etcd
	$(CHAOS) $(if $(SEED),--seed $(SEED),--runs $(RUNS))

pause-matrix: setup
	scripts/install-etcd
	$(CHAOS) --matrix $(PAUSE)

soak: setup
	SOFTUB_TEST_SOAK=600 $(BIN)/pytest -q -s tests/system/soak

# Each target for FUZZ_SECONDS. What they learn stays in build/fuzz, and so does any input that fails.
fuzz: sanitize-setup
	APT_OPTIONS=--no-install-recommends scripts/install-system-packages clang-16 libclang-rt-16-dev llvm-16
	build/sanitize-venv/bin/pip install -q atheris
	scripts/fuzz $(FUZZ_SECONDS) $(TARGETS)

# An sdist, and a wheel for this machine's Python and glibc that has libcrypto in it.
dist: setup
	$(BIN)/pip install -q build auditwheel patchelf
	rm -rf dist build/wheel
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m build -q -n -x --sdist --wheel \
	  -C build-dir=$(BUILD) -o build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip -w dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist

test-install: dist
	SOFTUB_TEST_INSTALL=$(WAYS) $(BIN)/pytest -q tests/system/install

test-aarch64: setup
	APT_OPTIONS=--no-install-recommends scripts/install-system-packages g++-aarch64-linux-gnu qemu-user
	scripts/test-aarch64 $(VENV) -n 2 -m "not slow" $(EMULATED)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

# An editable install has no bytecode, and where Python may write none, every start would compile.
setup: $(BUILD)/installed
	@$(BIN)/python -m compileall -q src

$(VENV)/ready: pyproject.toml
	scripts/install-system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q scikit-build-core nanobind cmake ninja
	touch $@

$(BUILD)/installed: $(VENV)/ready CMakeLists.txt $(NATIVE)
	@echo "Building the native core (a minute or two the first time)"
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation -e '.[test]' \
	  --config-settings=build-dir=$(BUILD) --config-settings=cmake.define.SOFTUB_TESTING=ON \
	  $(BUILD_SETTINGS)
	touch $@

$(VENV)/linters: $(BUILD)/installed scripts/linters.txt
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q -r scripts/linters.txt
	touch $@

# The build writes the stubs from the bindings. mypy and editors look for them in the source.
stub: $(BUILD)/installed
	@cp $(BUILD)/_headers.pyi src/softub/_base
	@cp $(BUILD)/_native.pyi src/softub/_core

lint: $(VENV)/linters stub
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

tidy: $(VENV)/linters
	@scripts/clang-tidy $(BIN)/clang-tidy $(BUILD)

format: $(VENV)/linters
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

# A build with ASan and UBSan, in an environment of its own.
sanitize-setup:
	$(MAKE) setup VENV=build/sanitize-venv BUILD=build/sanitize BUILD_SETTINGS="\
	  --config-settings=cmake.define.SOFTUB_SANITIZE=address,undefined \
	  --config-settings=cmake.build-type=None --config-settings=install.strip=false"

# The quick tests that lean on native code, on that build. `SANITIZED=tests` runs them all.
# Python itself has no sanitizer, so the runtime is preloaded and leaks at exit are not reported.
# Tests of windows expect SIGBUS to end a process, so ASan leaves that signal alone.
sanitize: sanitize-setup
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:handle_sigbus=0 \
	  UBSAN_OPTIONS=print_stacktrace=1 \
	  PYTHONMALLOC=malloc build/sanitize-venv/bin/pytest -q -n $(JOBS) --dist loadfile \
	  --capture=sys -m "not unsanitized and not slow" $(SANITIZED)

# liburma under many threads. Only the C libraries are built, since Python would need TSan too.
tsan: $(VENV)/ready
	PATH="$(abspath $(BIN)):$$PATH" cmake -S . -B build/tsan -G Ninja -DCMAKE_BUILD_TYPE=None \
	  -DSOFTUB_SANITIZE=thread -DPython_EXECUTABLE="$(abspath $(BIN))/python" \
	  -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	$(BIN)/cmake --build build/tsan --target softub urma
	$(CC) -fsanitize=thread -O1 -g -D_GNU_SOURCE -Inative/abi/include -o build/tsan/threads \
	  tests/abi/urma/programs/threads.c tests/abi/urma/programs/side.c \
	  -Lbuild/tsan/native/abi -lurma -Wl,-rpath-link,build/tsan
	set -e; for path in direct wire; do \
	  SOFTUB_PATH=$$path SOFTUB_DEVICES=udma0,udma1 SOFTUB_TIMEOUT=30 TSAN_OPTIONS=halt_on_error=1 \
	  LD_LIBRARY_PATH=build/tsan:build/tsan/native/abi build/tsan/threads stress; done

clean:
	rm -rf build $(VENV)
