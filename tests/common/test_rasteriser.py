"""Behaviour specific to each rasteriser back end. tests/gpu checks their values and gradients."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import gsplat
import numba
import pytest
import torch
from gsplat.cuda import _torch_impl, _wrapper

from splatlabel.common.errors import InputError
from splatlabel.common.splat.raster import cpu, cuda
from tests.support import reference_rasteriser as reference


def test_result_is_bit_identical_for_any_thread_count():
    gaussians = reference.create_random_gaussians(4, gaussian_count=2000)
    expected = reference.compute_image_and_gradients(cpu.rasterise, gaussians)
    thread_count = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert all(map(torch.equal, reference.compute_image_and_gradients(cpu.rasterise, gaussians), expected))
    finally:
        numba.set_num_threads(thread_count)


def test_culls_non_finite_gaussians():
    gaussians = reference.create_random_gaussians(5)
    expected = cpu.rasterise(*(tensor[3:] for tensor in gaussians), reference.PINHOLE)
    means, quaternions, scales, *_ = gaussians
    means[0, 0] = math.nan
    quaternions[1] = 0
    scales[2] = math.inf
    means[:3, 2] = 1
    assert torch.equal(cpu.rasterise(*gaussians, reference.PINHOLE), expected)


class TorchKernels:
    """Replaces gsplat's compiled extension, so that all of its Python code, including validation, runs on a CPU."""

    def __init__(self):
        self.called_names = []

    def __call__(self, name):
        def call_kernel(*arguments):
            self.called_names.append(name)
            for tensor in filter(torch.is_tensor, arguments):
                assert tensor.is_contiguous(), name
                assert tensor.dtype in (torch.float32, torch.int32, torch.int64), name
            return getattr(self, name)(*arguments)

        return call_kernel

    def projection_ewa_3dgs_fused_fwd(self, means, _, quats, scales, opacities, views, intrinsics, *options):
        covariances, _ = _torch_impl._quat_scale_to_covar_preci(quats, scales, compute_preci=False)
        return _torch_impl._fully_fused_projection(means, covariances, views, intrinsics, *options[:5])

    def intersect_tile(self, means2d, radii, depths, _images, _ids, _count, tile_size, column_count, row_count, *_):
        return _torch_impl._isect_tiles(means2d, radii, depths, tile_size, column_count, row_count)

    def intersect_offset(self, *arguments):
        return _torch_impl._isect_offset_encode(*arguments)

    def rasterize_to_pixels_3dgs_fwd(
        self, means2d, conics, colors, opacities, _bg, _mask, width, height, tile, tile_offsets, ids
    ):
        image = torch.zeros(height, width, colors.shape[-1])
        transmittance = torch.ones(height, width)
        y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
        for index, gaussian_ids in enumerate(ids.tensor_split(tile_offsets.flatten()[1:].tolist())):
            row, column = divmod(index, tile_offsets.shape[-1])
            area = slice(row * tile, (row + 1) * tile), slice(column * tile, (column + 1) * tile)
            for i in gaussian_ids:
                dx = x[area] - means2d[0, i, 0]
                dy = y[area] - means2d[0, i, 1]
                (a, b, c) = conics[0, i]
                alpha = (opacities[0, i] * torch.exp(-(a * dx * dx + c * dy * dy) / 2 - b * dx * dy)).clamp(max=0.999)
                weight = transmittance[area] * alpha * (alpha >= 1 / 255)
                transmittance[area] -= weight
                image[area] += (weight * (transmittance[area] > 1e-4))[..., None] * colors[0, i]
        return image[None], 1 - transmittance[None, ..., None], torch.zeros(1, height, width, dtype=torch.int32)


@pytest.mark.parametrize("channel_count", [8, 10])
def test_gsplat_call_is_valid_and_matches_cpu(monkeypatch, channel_count):
    kernels = TorchKernels()
    monkeypatch.setattr(_wrapper, "_make_lazy_cuda_func", kernels)
    monkeypatch.setattr(_wrapper, "_make_lazy_cuda_obj", lambda name: name)
    # Transposed views, as the fit passes them.
    gaussians = [
        tensor.t().contiguous().t()
        for tensor in reference.create_random_gaussians(6, gaussian_count=60, channel_count=channel_count)
    ]
    image = cuda.rasterise(*gaussians, reference.PINHOLE)
    assert kernels.called_names[-1] == "rasterize_to_pixels_3dgs_fwd"
    assert gsplat.__version__ == "1.5.3"
    reference.assert_results_close([image], [cpu.rasterise(*gaussians, reference.PINHOLE)], 1e-4)


def test_reports_kernels_built_for_another_gpu(monkeypatch):
    def raise_architecture_error(_):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(_wrapper, "_make_lazy_cuda_func", TorchKernels())
    monkeypatch.setattr(_wrapper, "_make_lazy_cuda_obj", lambda name: name)
    cuda.verify_test_render("cpu")
    monkeypatch.setattr(_wrapper, "_make_lazy_cuda_func", raise_architecture_error)
    with pytest.raises(InputError, match=r"no kernel image.*CUDA_ARCHS"):
        cuda.verify_test_render("cpu")


def test_reports_missing_cuda_toolkit(monkeypatch):
    monkeypatch.setitem(sys.modules, "gsplat.cuda._backend", SimpleNamespace(_C=None))
    with pytest.raises(InputError, match=r"CUDA toolkit.*--device cpu"):
        cuda.require_kernels()
    assert "_C = None" in Path(_wrapper.__file__).with_name("_backend.py").read_text()
