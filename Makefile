PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OPENMPI := $(abspath $(VENV))/openmpi
MINIO := $(abspath $(VENV))/minio
AZURITE := $(abspath $(VENV))/azurite
GCS := $(abspath $(VENV))/gcs
WHEEL_TOOLS := $(abspath $(VENV))/wheel
DIST ?= dist
ORACLES := darshan==3.5.0 megatron-core==0.16.1 mosaicml-streaming==0.13.0
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
BUILD_INPUTS := pyproject.toml setup.py $(wildcard dlio/_native/*.pyx dlio/_native/*.pxd dlio/_native/*.h dlio/_native/recorder/*)

# pip would compile every file of PyTorch and TensorFlow. Python keeps the bytecode of the few that get imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo minio emulators environments test test-slow test-openmpi lint bench docs wheel

demo: $(VENV)/installed
	$(BIN)/dlio run demo

# The S3 tests use MinIO where it is present, and otherwise moto. DLIO_TEST_S3=minio or =moto insists on one.
# Three at a time keep two cores busy, since many tests wait for a timeout.
test: $(VENV)/installed-for-tests
	$(BIN)/pytest -n 3 --dist worksteal

# One at a time, for the memory that the largest networks take.
test-slow: $(VENV)/installed-for-tests $(OPENMPI)/bin/mpiexec emulators environments
	$(BIN)/pytest -m slow

# The tests under mpiexec again, with Open MPI in place of MPICH. Left out are long ones in which the MPI matters little.
test-openmpi: $(VENV)/installed-for-tests $(OPENMPI)/bin/mpiexec
	MPIEXEC=$(OPENMPI)/bin/mpiexec MPI4PY_LIBMPI=$(OPENMPI)/lib/libmpi.so.40 \
	OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe \
	OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_osc=sm \
	$(BIN)/pytest -n 2 tests/mpi tests/study/launch/test_binding.py \
		-k "not (test_gradients and tensorflow) and not (every_engine and not mpiio)"

$(OPENMPI)/bin/mpiexec: | $(BIN)/pip
	$(BIN)/python -m venv $(OPENMPI)
	$(OPENMPI)/bin/pip install --quiet openmpi

minio: $(MINIO)/bin/minio

$(MINIO)/bin/minio: | $(BIN)/pip
ifneq ($(shell command -v minio),)
	mkdir -p $(@D) && ln -sf "$$(command -v minio)" $@
else ifneq ($(CONDA),)
	$(CONDA) create --quiet --yes --prefix $(MINIO) --override-channels --channel conda-forge minio-server
else
	@echo "MinIO cannot be installed. Put minio, micromamba, mamba or conda on the PATH." >&2; exit 1
endif

# For the tests of az:// and gs://. Azurite needs Node.js and npm.
emulators: $(AZURITE)/node_modules/.bin/azurite-blob $(GCS)/bin/gcp-storage-emulator

$(AZURITE)/node_modules/.bin/azurite-blob: | $(BIN)/pip
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(AZURITE) azurite

$(GCS)/bin/gcp-storage-emulator: | $(BIN)/pip
	$(BIN)/python -m venv $(GCS)
	$(GCS)/bin/pip install --quiet gcp-storage-emulator

# For the tests of Caffe, Caffe2 and MXNet, which skip without them. They go into the user's cache.
environments: $(VENV)/installed
	$(if $(CONDA),$(BIN)/dlio env create caffe caffe2 mxnet)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/cython-lint $(filter %.pyx %.pxd,$(BUILD_INPUTS))
	$(BIN)/lint-imports

# The pages that list every key and every field of the result.
docs: $(VENV)/installed
	$(BIN)/python docs/generate.py

bench: $(VENV)/installed-for-tests minio
	DLIO_TEST_S3=minio $(BIN)/pytest benchmarks --benchmark-columns=median,iqr,rounds --benchmark-sort=name

# zig's C compiler links to any glibc, so a wheel for old systems needs no container. It switches off every feature that
# the oldest x86-64 CPU lacks, even in a function that asks for AVX-512. The two that are named again here allow such
# functions, and change no other code.
MACHINE := $(shell uname -m)
ZIG_CC := $(WHEEL_TOOLS)/bin/python -m ziglang cc -target $(MACHINE)-linux-gnu.2.17 \
	$(if $(filter x86_64,$(MACHINE)),-mcpu=baseline+crc32+evex512)

# It is built from a copy, so that no object file of another compiler gets in. The flags replace those of this Python,
# which may name a newer CPU or folders of this machine. Debian keeps a part of Python's headers in /usr/include.
wheel: $(WHEEL_TOOLS)/bin/auditwheel
	rm -rf $(WHEEL_TOOLS)/source && mkdir $(WHEEL_TOOLS)/source
	cp -r pyproject.toml setup.py README.md LICENSE dlio workloads $(WHEEL_TOOLS)/source
	CC="$(ZIG_CC)" CFLAGS="-DNDEBUG -fwrapv -fomit-frame-pointer -idirafter /usr/include" \
	LDSHARED="$(ZIG_CC) -shared -s" $(WHEEL_TOOLS)/bin/python -m build --quiet --wheel $(WHEEL_TOOLS)/source
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" auditwheel repair --plat manylinux_2_17_$(MACHINE) --wheel-dir $(DIST) \
		$(WHEEL_TOOLS)/source/dist/*.whl

$(WHEEL_TOOLS)/bin/auditwheel:
	$(PYTHON) -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/pip install --quiet auditwheel 'build>=1.4' patchelf ziglang==0.15.2

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-for-tests: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test,lint]'
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/oracles $(ORACLES)
	touch $@ $(VENV)/installed
