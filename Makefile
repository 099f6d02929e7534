PYTHON ?= python3
MODEL ?=
URL ?= http://127.0.0.1:11434
ARGS ?=

BIN := .venv/bin
C_SOURCES := $(wildcard csrc/*/*.c csrc/*/*/*.c)
EXACT_SOURCES := $(wildcard csrc/cpu/*.c csrc/exact/cpu/*.c) csrc/quant/layouts.c
C_TESTS := $(wildcard tests/c/*.c)
C_FILES := $(C_SOURCES) $(C_TESTS) $(wildcard csrc/*.h csrc/*/*.h csrc/*/*/*.h tests/c/*.h)
CUDA_FILES := $(wildcard csrc/exact/cuda/* tests/c/cuda/*)
STRICT := -std=c11 -ffp-contract=off -fno-trapping-math -fno-math-errno \
	-Wall -Wextra -Wpedantic -Wshadow -Werror -Icsrc
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: chat proxy test test-device test-gpu gpu-bundle test-frameworks test-servers test-install \
	test-windows lint test-c test-clang test-neon wheel environment dev-environment

chat:
	@$(PYTHON) tools/dev/bootstrap.py --chat $(MODEL) $(ARGS)

proxy:
	@$(PYTHON) tools/dev/bootstrap.py --proxy
	@$(BIN)/pykls proxy "$(URL)" $(ARGS)

test: dev-environment
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# On Windows' own Python. tools/dev/wine.py says what it needs.
test-windows: dev-environment
	$(BIN)/python -m tools.dev.wine -m pytest -n 2 --dist loadfile -rsfE $(ARGS)

# On llama.cpp's RPC device, served on loopback.
test-device: dev-environment
	$(BIN)/python -m tools.dev.device.stand_in $(BIN)/python -m pytest --require-gpu \
		tests/gpu/test_gpu.py tests/gpu/test_rpc.py $(ARGS)

test-gpu:
	$(PYTHON) -m tools.dev.device.stages --bundle='$(BUNDLE)' --stage='$(STAGE)' \
		--minutes='$(or $(MINUTES),inf)' $(if $(STAND_IN),--stand-in) --model='$(MODEL)' \
		--large-model='$(LARGE_MODEL)' --pytest='$(subst ','\'',$(ARGS))'

gpu-bundle: dev-environment
	$(BIN)/python -m tools.dev.device.bundle '$(or $(BUNDLE),dist/gpu-bundle)' \
		--python-version='$(PYTHON_VERSION)'

# The frameworks get an environment of their own, which sees .venv's packages but cannot change them.
test-frameworks: dev-environment
	$(BIN)/python -m venv --without-pip .venv/frameworks
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo .venv/frameworks/lib/*/site-packages)/development.pth"
	.venv/frameworks/bin/python -m pip install -q --only-binary llama-cpp-python \
		-r tests/frameworks/requirements.txt
	.venv/frameworks/bin/python -m pytest tests/frameworks $(ARGS)

# Needs llama-server and ollama on the PATH.
test-servers: dev-environment
	$(BIN)/python -m pytest tests/servers $(ARGS)

# It installs the last commit, outside the checkout, from a wheel and from a git URL.
test-install: environment
	$(BIN)/python -m tools.dev.check_install

lint: dev-environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(CUDA_FILES) tools/*/*.c

test-c: build/c-tests build/c-tests-sanitized
	build/c-tests
	build/c-tests-sanitized

# The digest covers every bit that the kernels give.
test-clang: build/c-tests build/c-tests-clang
	build/c-tests > build/usual.txt
	build/c-tests-clang > build/clang.txt
	test "$$(grep ^digest build/usual.txt)" = "$$(grep ^digest build/clang.txt)"

# Needs qemu-user and gcc-aarch64-linux-gnu.
test-neon: build/c-tests build/c-tests-aarch64
	build/c-tests > build/native.txt
	qemu-aarch64 build/c-tests-aarch64 > build/aarch64.txt
	grep '^neon' build/aarch64.txt
	test "$$(grep ^digest build/native.txt)" = "$$(grep ^digest build/aarch64.txt)"

# For Linux. The wheel is built from the sdist, so a file missing there fails here.
# Python's own link command may write this machine's paths into the extension.
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel
	build/wheel/bin/pip install --quiet abi3audit auditwheel build patchelf
	LDSHARED="$(CC) -shared" build/wheel/bin/python -m build --quiet --outdir build/wheel/dist
	build/wheel/bin/abi3audit --strict --summary build/wheel/dist/*.whl
	PATH="$(CURDIR)/build/wheel/bin:$$PATH" auditwheel repair --strip -w dist build/wheel/dist/*.whl
	cp build/wheel/dist/*.tar.gz dist

environment:
	@$(PYTHON) tools/dev/bootstrap.py

dev-environment:
	@$(PYTHON) tools/dev/bootstrap.py --dev

# A program of all C sources and tests. Its arguments are a name, a compiler and its flags.
# The emulated kernels are long, and their speed does not matter.
define C_TEST_PROGRAM
build/$(1): $(patsubst %.c,build/objects/$(1)/%.o,$(C_SOURCES) $(C_TESTS))
	$(2) $(3) $$^ -lm -o $$@

build/objects/$(1)/%.o: %.c
	@mkdir -p $$(@D)
	$(2) $(STRICT) $(3) $$(if $$(findstring emulated_,$$<),-O1 -g0) -MMD -MP -c $$< -o $$@
endef

$(eval $(call C_TEST_PROGRAM,c-tests,$(CC),-O3))
$(eval $(call C_TEST_PROGRAM,c-tests-sanitized,$(CC),-O1 -g $$(SANITIZERS)))
$(eval $(call C_TEST_PROGRAM,c-tests-clang,clang,-O3))
$(eval $(call C_TEST_PROGRAM,c-tests-aarch64,aarch64-linux-gnu-gcc,-O3 -static))
-include $(wildcard build/objects/*/*/*/*.d build/objects/*/*/*/*/*.d)

build/bench-kernels: tools/bench/kernels.c $(EXACT_SOURCES:%.c=build/objects/c-tests/%.o)
	$(CC) $(STRICT) -Wno-unused-function -O2 $^ -lm -o $@

build/remote-engine-aarch64: tools/dev/remote_engine.c \
		$(EXACT_SOURCES:%.c=build/objects/c-tests-aarch64/%.o)
	aarch64-linux-gnu-gcc $(STRICT) -O2 -static $^ -lm -o $@

# For avx_vnni or avx512_vnni, on a CPU that has only AVX2.
build/remote-engine-avx_vnni build/remote-engine-avx512_vnni: build/remote-engine-%: \
		tools/dev/remote_engine.c build/objects/c-tests/tests/c/emulated_%.o \
		$(EXACT_SOURCES:%.c=build/objects/c-tests/%.o)
	$(CC) $(STRICT) -O2 -DEMULATED=emulated_$* '-DEMULATED_NAME="$*, emulated"' $^ -lm -o $@

build/emulated-cuda.so: $(C_FILES) $(CUDA_FILES)
	@mkdir -p build
	$(CXX) -std=c++17 -ffp-contract=off -fno-strict-aliasing -O1 -shared -fPIC -Icsrc \
		-fsanitize=alignment -fsanitize-undefined-trap-on-error tests/c/cuda/emulated.cpp -o $@
