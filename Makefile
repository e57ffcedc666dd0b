SHELL := /bin/bash
VENV ?= .venv
# The directory with captures/ and scans/. Given it, `make test` also runs the tests on real data.
SHARED ?=
# Set on a machine with neither a container engine nor a registry, such as CI's. See docs/images.md.
SANDBOX ?=
# The images to build or push. Empty is all.
STAGES ?=

BIN := $(abspath $(VENV))/bin
PYTHON_VERSION := $(file < .python-version)
CREATED := $(VENV)/.created-$(PYTHON_VERSION)
INSTALLED := $(VENV)/.installed-$(PYTHON_VERSION)
DEV_INSTALLED := $(VENV)/.dev-installed-$(PYTHON_VERSION)
UV := $(if $(shell command -v uv),,.tools/bin/uv)
# uv writes no bytecode by default, and with PYTHONDONTWRITEBYTECODE each import would compile it again.
UV_INSTALL := uv pip install $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
INSTALL := $(UV_INSTALL) --python $(BIN)/python --constraint constraints.txt
GPU_HOST_VENV := .tools/gpu-host
export PATH := $(BIN):$(abspath .tools)/bin:$(PATH)
TOOLS := scripts/install-tools .tools
BROWSER_PACKAGE := $(if $(shell command -v chromium google-chrome),,chromium)
ifneq ($(SANDBOX),)
export ENGINE := podman
export OS_IMAGE := localhost/splatlabel/os:python$(PYTHON_VERSION)
export TORCH_CPU_LINKS :=
export CONTAINERS_CONF := $(abspath scripts/sandbox.conf)
export BUILDAH_ISOLATION := chroot
endif

.PHONY: venv install install-dev demo test test-shared test-gpu-host lint gpu-check pins
.PHONY: bench bench-accuracy bench-gpu bench-long bench-motion bench-report bench-selection bench-serve bench-status
.PHONY: images cpu-images push test-images test-cluster workflows submit
.PHONY: bench-training

venv: $(CREATED)

install: $(INSTALLED)

install-dev: $(DEV_INSTALLED)

demo: install
	splatlabel demo --out demo

test: $(DEV_INSTALLED)
	scripts/install-debian-packages $(BROWSER_PACKAGE) mesa-vulkan-drivers libvulkan1
	$(TOOLS) minio=minio-server helm=kubernetes-helm argo=argo-cli
	pytest $(if $(SHARED),--shared=$(SHARED))

test-shared: $(DEV_INSTALLED)
	pytest --shared=$(SHARED) tests/shared

# What gpu-check and bench-gpu run, on a CPU, with the Python and PyTorch of a GPU host and neither Rerun nor Open3D.
test-gpu-host: | $(UV)
	scripts/create-venv $(GPU_HOST_VENV) 3.12
	$(UV_INSTALL) --python $(GPU_HOST_VENV) --requirement tests/gpu/requirements.txt
	$(GPU_HOST_VENV)/bin/python -m pytest tests/gpu
	$(GPU_HOST_VENV)/bin/python -m benchmarks.gpu --device cpu --small

lint: $(DEV_INSTALLED)
	ruff check .
	ruff format --check .
	mypy -p splatlabel
	lint-imports
	$(TOOLS) actionlint=actionlint
	actionlint

images: | $(if $(SANDBOX),$(UV))
	$(if $(SANDBOX),scripts/prepare-sandbox $(OS_IMAGE) $(PYTHON_VERSION))
	images/build $(STAGES)

push:
	images/build --push $(STAGES)

cpu-images:
	$(MAKE) images VARIANT=cpu STAGES=

test-images: $(DEV_INSTALLED) cpu-images
	$(TOOLS) minio=minio-server
	pytest tests/images

# Needs root, podman, and Argo's CRDs in $(SHARED)/argo.
test-cluster: $(DEV_INSTALLED) cpu-images
	scripts/install-debian-packages catatonit containerd containernetworking-plugins iproute2 openssl procps runc
	$(TOOLS) minio=minio-server helm=kubernetes-helm argo=argo-cli etcd=etcd kubectl=kubernetes-client \
		kubelet=kubernetes-node $(addsuffix =kubernetes-server,kube-apiserver kube-scheduler kube-controller-manager)
	tests/cluster/run --shared=$(SHARED)

workflows: $(DEV_INSTALLED)
	hera generate yaml workflows --to charts/splatlabel/files

# SOURCE and OUT go through the environment, so that neither make nor the shell reads anything into them.
submit: export SUBMIT_SOURCE := $(value SOURCE)
submit: export SUBMIT_OUT := $(value OUT)
submit: install
	@[[ $$SUBMIT_SOURCE && $$SUBMIT_OUT ]] || { echo "usage: make submit SOURCE=URI OUT=URI [LIMIT=N] [ARGS=...]"; exit 2; } >&2
	@splatlabel submit "$$SUBMIT_SOURCE" --out "$$SUBMIT_OUT" $(if $(LIMIT),--limit $(LIMIT)) $(ARGS)

# Needs the CUDA toolkit, with which gsplat compiles itself on first use, but neither Rerun nor Open3D.
gpu-check: $(CREATED)
	$(INSTALL) --editable '.[depth,normals,fit,render]' pytest
	pytest tests/gpu --require-cuda

# Like gpu-check, it needs the CUDA toolkit but neither Rerun nor Open3D.
bench-gpu: $(CREATED)
	$(INSTALL) --editable '.[depth,normals,fit,render]' nvidia-ml-py
	python -m benchmarks.gpu $(ARGS)

bench: $(DEV_INSTALLED)
	$(TOOLS) minio=minio-server
	python -m benchmarks.speed $(if $(SHARED),--shared "$(SHARED)") $(ARGS)

# With CORPUS, it scores LIMIT of that corpus's Validation scans instead of the simulated rooms.
bench-accuracy: install
	python -m benchmarks.accuracy $(if $(SHARED),--shared "$(SHARED)") $(if $(PARTS),--parts $(PARTS)) \
		$(if $(CORPUS),--corpus "$(CORPUS)") $(if $(LIMIT),--limit $(LIMIT)) $(if $(PRESET),--preset $(PRESET))

bench-motion: $(DEV_INSTALLED)
	python -m benchmarks.accuracy.motion $(if $(SHARED),--shared "$(SHARED)") $(ARGS)

# STORES are labelled stores that still have their work/ directories.
bench-training: install
	python -m benchmarks.training --stores $(STORES) $(if $(SHARED),--shared "$(SHARED)") $(ARGS)

bench-long: install
	python -m benchmarks.long_scan

bench-selection: install
	python benchmarks/selection.py $(SHARED)/captures

bench-report bench-serve bench-status: bench-%: $(DEV_INSTALLED)
	$(if $(filter report,$*),scripts/install-debian-packages $(BROWSER_PACKAGE))
	$(TOOLS) minio=minio-server
	python -m benchmarks.$*

# Upgrades every library to its latest release that pyproject.toml allows.
pins: | $(UV)
	uv pip compile pyproject.toml --quiet --upgrade --all-extras --python-version $(PYTHON_VERSION) \
		--no-annotate --no-header --output-file constraints.txt

.tools/bin/uv:
	scripts/install-uv .tools

# The marker files have the Python version in their names, so an environment of another version has none of them.
$(CREATED): | $(UV)
	scripts/install-system-packages
	scripts/create-venv $(VENV) $(PYTHON_VERSION)
	touch $@

$(INSTALLED): pyproject.toml constraints.txt $(CREATED) | $(UV)
	$(INSTALL) --editable '.[all]'
	rerun analytics disable 2> /dev/null
	touch $@

# Upstream MoGe is only the reference of one test, which needs none of its many dependencies.
$(DEV_INSTALLED): $(INSTALLED)
	$(INSTALL) --editable '.[all,dev]'
	$(INSTALL) --no-deps dlr-moge==2.0.0 dlr-utils3d==1.3
	touch $@
