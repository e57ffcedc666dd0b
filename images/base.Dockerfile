# The layers that the stages' images share. `images/build` makes each target that a stage's Dockerfile names.
ARG OS_IMAGE=debian:bookworm-slim
ARG GSPLAT_IMAGE=localhost/splatlabel/gsplat-wheel

# Debian's own Python is older than .python-version, and is needed only to install uv.
FROM ${OS_IMAGE} AS uv
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv
ARG UV
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir "$UV"

# uv downloads the interpreter unless OS_IMAGE has it.
FROM ${OS_IMAGE} AS interpreter
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt \
    && useradd --uid 10001 --no-create-home --home-dir /tmp stage
COPY --from=uv /opt/uv/bin/uv /usr/local/bin/
ARG PYTHON_VERSION
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache \
    if [ -s /run/secrets/ca ]; then export SSL_CERT_FILE=/run/secrets/ca; fi \
    && UV_PYTHON_INSTALL_DIR=/opt/python UV_COMPILE_BYTECODE=1 uv venv --python "$PYTHON_VERSION" /opt/venv

FROM interpreter AS base-python
# The root is read-only, so whatever a library writes goes to /tmp.
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1
# Containers share their cores, and OpenMP threads that spin for long then keep each other from running.
ENV GOMP_SPINCOUNT=1000
COPY images/install /usr/local/bin/install-python
COPY pyproject.toml constraints.txt /opt/requirements/
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache install-python -r pyproject.toml

# splatlabel itself is each image's last layer, so an edit rebuilds and pushes nothing else.
FROM base-python AS package-build
COPY . /source
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache \
    install-python --no-deps --reinstall --prefix /package /source
FROM scratch AS package
COPY --from=package-build /package /opt/venv

FROM base-python AS base-rerun
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache install-python -r pyproject.toml --extra select

FROM base-python AS base-torch-cpu
ARG TORCH
ARG TORCH_CPU_LINKS
# Triton takes 1 GB and compiles only for GPUs.
ENV UV_EXCLUDE=/opt/requirements/excluded.txt
RUN echo triton > "$UV_EXCLUDE"
# Without TORCH_CPU_LINKS this is PyTorch's default build, which also runs on a CPU but includes the CUDA libraries.
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache --mount=type=bind,from=wheels,target=/wheels \
    if [ "$TORCH_CPU_LINKS" ]; then install-python --find-links "$TORCH_CPU_LINKS" "$TORCH+cpu"; \
    else install-python --no-cache "$TORCH"; fi

FROM base-torch-cpu AS base-gsplat-cpu
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache install-python -r pyproject.toml --extra fit

# torch's wheels bring the CUDA runtime. NVIDIA_VISIBLE_DEVICES stays unset: `all` would bypass the scheduler.
FROM base-python AS base-torch-cuda
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache install-python torch
# `torch.compile` builds Triton's launchers at run time. Its cache is specific to the GPU, so a build cannot fill it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt
ENV TORCHINDUCTOR_CACHE_DIR=/tmp/torchinductor
ENV SPLATLABEL_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${GSPLAT_IMAGE} AS gsplat-wheel
FROM base-torch-cuda AS base-gsplat-cuda
COPY --from=gsplat-wheel / /opt/wheels/
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache \
    install-python /opt/wheels/gsplat-*.whl -r pyproject.toml --extra fit \
    && python -c 'from gsplat.cuda._backend import _C; assert _C'
