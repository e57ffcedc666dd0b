"""Times the rasteriser's forward and backward pass on a labelled scan. Prints seconds for one and two threads."""

import sys
import time
from statistics import median_high

import numba
import torch
from torch import Tensor

from splatlabel import open_scan
from splatlabel.common import allocator
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.raster import rasterise
from splatlabel.common.splat.surface import (
    DevicePose,
    compute_gaussian_radii,
    find_visible_gaussians,
)

_VIEW_COUNT = 8
_CHANNEL_COUNT = 8
_THREAD_COUNT_SEQUENCE = ((1,) * 4 + (2,) * 4) * 2


def _create_inputs(splat: Splat, camera: Camera) -> list[Tensor]:
    """Return the rasteriser's inputs, as autograd leaves, for the Gaussians that `camera` sees."""
    pose = DevicePose.from_camera(camera, torch.device("cpu"))
    visible = splat[find_visible_gaussians(splat.means, compute_gaussian_radii(splat), pose, camera.pinhole)]
    tensors = (
        pose.transform_to_camera(visible.means).T,
        visible.quaternions @ pose.quaternion_matrix.T,
        visible.log_scales.exp(),
        visible.opacity_logits[:, 0].sigmoid(),
        torch.rand(len(visible), _CHANNEL_COUNT),
    )
    return [tensor.contiguous().requires_grad_() for tensor in tensors]


def _measure_view(splat: Splat, camera: Camera) -> tuple[float, float]:
    """Return the median seconds on one thread and on two."""
    inputs = _create_inputs(splat, camera)
    d_image = torch.rand(_CHANNEL_COUNT, camera.pinhole.height, camera.pinhole.width)
    times_s: dict[int, list[float]] = {1: [], 2: []}
    for thread_count in _THREAD_COUNT_SEQUENCE:
        numba.set_num_threads(thread_count)
        start_s = time.perf_counter()
        torch.autograd.grad(rasterise(*inputs, camera.pinhole), inputs, d_image)
        times_s[thread_count].append(time.perf_counter() - start_s)
    return median_high(times_s[1]), median_high(times_s[2])


def main(store: str, segment: str) -> None:
    scan = open_scan(store, segment)
    splat = Splat.parse(scan.read_splat_file("safetensors"), "cpu")[0]
    frames = scan.frames()
    view_times_s = [_measure_view(splat, frame.camera) for frame in frames[:: 1 + len(frames) // _VIEW_COUNT]]
    print(*map(sum, zip(*view_times_s, strict=True)))


if __name__ == "__main__":
    allocator.configure_allocator()
    main(*sys.argv[1:])
