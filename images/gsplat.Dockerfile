# gsplat's wheel, with its kernels compiled. nvcc needs no GPU. This is the slowest step of all, so it depends on
# nothing but its arguments and stays cached while the project changes.
FROM localhost/splatlabel/interpreter AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
ARG PYTHON_VERSION
ENV PATH=/opt/venv/bin:$PATH CUDA_HOME=/opt/venv/lib/python$PYTHON_VERSION/site-packages/nvidia/cu13
ARG TORCH
# torch pins `cuda-toolkit`, so the compiler is the one that matches its runtime.
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache \
    if [ -s /run/secrets/ca ]; then export SSL_CERT_FILE=/run/secrets/ca; fi \
    && uv pip install --python /opt/venv --link-mode copy --upgrade "$TORCH" 'cuda-toolkit[cccl,crt,nvcc,nvvm]' \
        ninja numpy pip setuptools wheel \
    && ln -s libcudart.so.13 "$CUDA_HOME/lib/libcudart.so"
ARG GSPLAT
ARG TORCH_CUDA_ARCH_LIST="9.0;12.0"
# gsplat's setup.py passes -std=c++17, but PyTorch's headers require C++20. nvcc uses the last value.
ENV NVCC_APPEND_FLAGS=-std=c++20
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && MAX_JOBS=$(nproc) pip wheel --verbose --no-deps --no-build-isolation --no-binary gsplat --wheel-dir /wheels "$GSPLAT"

FROM scratch
COPY --from=build /wheels /
