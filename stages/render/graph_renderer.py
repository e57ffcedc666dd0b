"""Label rendering as CUDA graph replays. The next batch is queued before the host waits for the current one."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splatlabel.common.geometry.camera import Camera
from splatlabel.common.kernels.compilation import compile_function
from splatlabel.common.kernels.self_check import require_close, run_self_check
from splatlabel.common.splat import label_kernels
from splatlabel.common.splat.confidence import compute_confidence, compute_uncertainty
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.label_renderer import LabelRenderer, RenderedLabels
from splatlabel.common.splat.packed_camera import PackedCamera, pack_camera
from splatlabel.common.splat.raster.graph_cache import RasterGraphCache
from splatlabel.common.splat.raster.static import StaticRasteriser
from splatlabel.common.splat.surface import GaussianPlanes, compute_gaussian_radii, transform_gaussians

_MAX_QUEUED_VIEWS = 8
_TOLERANCES = {"depth_m": 1e-3, "normals": 1e-2, "confidence": 2, "rgb": 2}
_MAX_MISMATCH_FRACTION = 0.01  # rounding moves a few pixels across the thresholds of validity and layer choice


def render_labels(splat: Splat, support: Tensor, cameras: Sequence[Camera]) -> Iterator[RenderedLabels]:
    """Yield each camera's labels: from graph replays if they reproduce the first camera's eager result."""
    eager_renderer, renderer = LabelRenderer(splat, support), GraphLabelRenderer(splat, support)
    if len(splat) and run_self_check("render", partial(_compare_with_eager, renderer, eager_renderer, cameras[0])):
        return renderer.render_views(cameras)
    return map(eager_renderer, cameras)


@dataclass(frozen=True, eq=False)
class _Download:
    camera: Camera
    outputs: list[Tensor]
    """The required capacity and the fields of `RenderedLabels`, in pinned memory."""
    completion: torch.cuda.Event


class GraphLabelRenderer:
    def __init__(self, splat: Splat, support: Tensor) -> None:
        self._device = support.device
        self._graphs = RasterGraphCache(self._device)
        per_gaussian = splat.to_packed().contiguous(), compute_gaussian_radii(splat), compute_uncertainty(support)
        self._render_view = partial(_render_view, *per_gaussian)

    def render_views(self, cameras: Iterable[Camera]) -> Iterator[RenderedLabels]:
        queued: deque[_Download] = deque()
        for camera in cameras:
            queued.append(self._launch_view(camera))
            if len(queued) == _MAX_QUEUED_VIEWS:
                yield self._wait_for_labels(queued.popleft())
        yield from map(self._wait_for_labels, queued)

    def _launch_view(self, camera: Camera) -> _Download:
        inputs = {"packed_camera": pack_camera(camera)}
        outputs = self._graphs.run_graph(self._render_view, camera.pinhole.size, inputs)
        downloads = [output.to("cpu", non_blocking=True, copy=True) for output in outputs]
        completion = torch.cuda.Event(blocking=True)
        completion.record()
        return _Download(camera, downloads, completion)

    def _wait_for_labels(self, download: _Download) -> RenderedLabels:
        download.completion.synchronize()
        required_capacity, *images = (output.numpy() for output in download.outputs)
        if required_capacity:
            self._graphs.reserve_capacity(download.camera.pinhole.size, int(required_capacity))
            return self._wait_for_labels(self._launch_view(download.camera))
        return RenderedLabels(*images)


@torch.no_grad()
def _render_view(
    values: Tensor, radii_m: Tensor, uncertainty: Tensor, rasteriser: StaticRasteriser, inputs: Mapping[str, Tensor]
) -> tuple[Tensor, ...]:
    camera = PackedCamera(inputs["packed_camera"])
    gaussians = _compiled_prepare(values, radii_m, uncertainty, camera)
    image, required_capacity = rasteriser(gaussians, camera.intrinsic_matrix)
    return required_capacity, *_compiled_labels(image, camera)


def _prepare_gaussians(
    values: Tensor, radii_m: Tensor, uncertainty: Tensor, camera: PackedCamera
) -> tuple[Tensor, ...]:
    splat = Splat.from_packed(values)
    is_visible = camera.compute_visibility(splat.means, radii_m)

    def build_features(planes: GaussianPlanes) -> Tensor:
        # The depth moments are centred on the mean log depth, which culled Gaussians must leave unchanged.
        mean_log_depth = torch.where(is_visible, planes.z_m, 1).log().sum() / is_visible.sum().clamp_min(1)
        planes = replace(planes, z_m=torch.where(is_visible, planes.z_m, mean_log_depth.exp()))
        return label_kernels.build_blend_features(planes, splat.colours, uncertainty)

    means, quaternions, scales, opacities, features = transform_gaussians(splat, camera.pose, build_features)
    return tuple(tensor.contiguous() for tensor in (means, quaternions, scales, opacities * is_visible, features))


def _compute_labels(image: Tensor, camera: PackedCamera) -> tuple[Tensor, ...]:
    height, width, _ = image.shape
    pixels = label_kernels.compute_label_pixels_torch(image.permute(2, 0, 1), camera.get_pinhole(width, height))
    return pixels.depth_m, pixels.normals, compute_confidence(pixels.depth_m, pixels.relative_error), pixels.rgb


_compiled_prepare = compile_function(_prepare_gaussians, dynamic=True)
_compiled_labels = compile_function(_compute_labels, dynamic=False)


def _compare_with_eager(renderer: GraphLabelRenderer, eager_renderer: LabelRenderer, camera: Camera) -> None:
    expected = eager_renderer(camera)
    _, replayed = renderer.render_views([camera, camera])  # the first run captures the graph
    for name, tolerance in _TOLERANCES.items():
        is_close = np.isclose(getattr(replayed, name), getattr(expected, name), rtol=0, atol=tolerance)
        require_close(f"the fraction of wrong pixels in {name}", 1 - float(is_close.mean()), _MAX_MISMATCH_FRACTION)
