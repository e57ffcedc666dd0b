"""The tests of `make gpu-check`. Each also runs on the CPU, so that CI catches errors in the test itself."""

import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        (pytest.fail if request.config.getoption("require_cuda") else pytest.skip)("PyTorch finds no CUDA device")
    return request.param
