"""The gsplat back end. Its callers handle poses, normals and depth, so this is the only CUDA-specific rendering."""

import importlib
from functools import cache

import gsplat
import torch
from torch import Tensor

from splatlabel.common.errors import DeviceError, InputError
from splatlabel.common.geometry.camera import Pinhole


@cache
def require_kernels() -> None:
    """Compile gsplat's kernels if necessary. Without a CUDA toolkit, gsplat would fail later with an obscure error."""
    remedy = "install a CUDA toolkit that matches PyTorch's, with nvcc on PATH, or use --device cpu"
    try:
        kernels = importlib.import_module("gsplat.cuda._backend")._C
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"gsplat's CUDA kernels do not build ({str(error)[-300:]})", remedy) from error
    if kernels is None:
        raise InputError("gsplat found no CUDA toolkit to build its kernels with", remedy)
    verify_test_render("cuda")


def verify_test_render(device: str) -> None:
    """Render one Gaussian: kernels built for another GPU load without error, and then fail or render nothing."""
    remedy = "build the image with this GPU's compute capability in CUDA_ARCHS, or select other nodes"
    try:
        ones3 = torch.ones(1, 3, device=device)
        ones4 = torch.ones(1, 4, device=device)
        # One opaque Gaussian at (1, 1, 1), which projects to pixel (8, 8).
        alpha = rasterise(ones3, ones4, ones3, ones4[:, 0], ones4, Pinhole(8, 8, 0, 0, 16, 16))[0, 8, 8].item()
    except RuntimeError as error:
        raise DeviceError(f"gsplat's kernels do not run on this GPU ({str(error)[:200]})", remedy) from error
    if not alpha > 0.5:
        raise DeviceError("gsplat's kernels render nothing on this GPU", remedy)


def rasterise(
    means: Tensor, quaternions: Tensor, scales: Tensor, opacities: Tensor, features: Tensor, pinhole: Pinhole
) -> Tensor:
    if len(means) == 0:
        return features.sum(0)[:, None, None].expand(-1, pinhole.height, pinhole.width)
    blended: Tensor = gsplat.rasterization(
        means=means,
        quats=quaternions,
        scales=scales,
        opacities=opacities,
        colors=features,
        viewmats=torch.eye(4, device=means.device)[None],
        Ks=means.new_tensor(pinhole.to_matrix(centre_offset=0.5))[None],
        width=pinhole.width,
        height=pinhole.height,
        packed=False,  # the caller has already culled
    )[0]
    return blended[0].permute(2, 0, 1)
