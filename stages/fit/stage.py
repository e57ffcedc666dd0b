"""The `fit` stage: initialise the Gaussians on the mesh, optimise them, and write the splat."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from splatlabel.common.errors import InputError
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.kernels.cuda_graph import should_use_graphs
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import FitResult, FuseResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.scan.calibrated_views import CalibratedViews
from splatlabel.common.scan.frames import CAMERAS, Stream
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.pixel_classes import PixelClassReader
from splatlabel.common.splat.gaussians import Splat
from splatlabel.stages.fit import FitSettings
from splatlabel.stages.fit.initialization import initialise_gaussians
from splatlabel.stages.fit.support import compute_view_support
from splatlabel.stages.fit.targets import TrainingViewLoader
from splatlabel.stages.fit.trainer import Trainer

_BYTES_PER_GAUSSIAN = 1500  # values, Adam's state, and one step's temporaries if all are in view
_GAUSSIAN_MEMORY_FRACTION = 0.5
_VIEW_MEMORY_FRACTION = 0.15  # the remainder is for images and tiles
_CUDA_BYTES_PER_PIXEL = 3000  # of a square of `image_size`: the graphs' temporaries, and the queued views
_MIN_OPACITY = 0.02
_PLANE_SUPPORT_FACTOR = 3  # a Gaussian on a fitted plane is also supported by the rest of the plane


def run(job: Job[FitSettings]) -> FitResult:
    views = CalibratedViews.from_fuse_result(job)
    settings = job.settings
    device = torch.device(job.device)
    budget_bytes = int(settings.max_memory_gb * 2**30)
    fuse_result = job.get_result(FuseResult)
    max_count = min(settings.max_gaussians, int(_GAUSSIAN_MEMORY_FRACTION * budget_bytes) // _BYTES_PER_GAUSSIAN)
    initial_splat, constrained_count = initialise_gaussians(
        Mesh.load(job.fetch_input("fuse", artifacts.MESH)), fuse_result.voxel_m, max_count
    )
    view_loader = TrainingViewLoader(
        views,
        classes=PixelClassReader(job),
        depth=_open_image_tables(job, "fuse"),
        normals=_open_image_tables(job, "normals"),
        device=device,
        budget_bytes=_compute_view_budget(device, budget_bytes, max_count, settings.image_size),
    )
    with _limit_device_memory(device, budget_bytes):
        frames = views.get_training_frames("wide") + views.get_training_frames("ultrawide")
        trainer = Trainer(
            Splat.from_packed(initial_splat.to_packed().to(device)),
            frames,
            settings,
            distance_m=fuse_result.distance_m,
            constrained_count=constrained_count,
        )
        trainer.fit(view_loader)
        opaque_rows = (trainer.splat.opacity_logits[:, 0].sigmoid() > _MIN_OPACITY).nonzero()[:, 0]
        splat = trainer.splat[opaque_rows]
        view_counts = compute_view_support(splat.means, views, view_loader, fuse_result.distance_m)
    splat.save(
        job.create_output_path(artifacts.SPLAT_TENSORS),
        support=view_counts * torch.where(opaque_rows < constrained_count, _PLANE_SUPPORT_FACTOR, 1),
    )
    splat.save_ply(job.create_output_path(artifacts.SPLAT_PLY))
    return FitResult(summary=f"{len(splat):,} Gaussians, {trainer.step_count} steps", gaussians=len(splat))


def _compute_view_budget(device: torch.device, budget_bytes: int, max_gaussian_count: int, image_size: int) -> int:
    """Return the bytes for cached views. Decoding is the bottleneck of the CUDA graph path, so it gets more."""
    min_bytes = int(_VIEW_MEMORY_FRACTION * budget_bytes)
    if not should_use_graphs(device):
        return min_bytes
    working_bytes = _BYTES_PER_GAUSSIAN * max_gaussian_count + _CUDA_BYTES_PER_PIXEL * image_size**2
    return max(min_bytes, budget_bytes - working_bytes)


def _open_image_tables(job: Job[FitSettings], stage: str) -> dict[Stream, ImageTableReader]:
    streams = (stream for stream in CAMERAS if job.has_input(stage, artifacts.get_image_table_name(stream)))
    return {
        stream: ImageTableReader(job.fetch_input(stage, artifacts.get_image_table_name(stream))) for stream in streams
    }


@contextmanager
def _limit_device_memory(device: torch.device, limit_bytes: int) -> Iterator[None]:
    """On CUDA, limit the allocator to `limit_bytes` more than is reserved already, such as by the networks."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    fraction = (torch.cuda.memory_reserved() + limit_bytes) / torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, fraction))
    try:
        yield
    except torch.OutOfMemoryError as error:
        remedy = "raise fit.max_memory_gb, or lower fit.image_size or fit.max_gaussians"
        raise InputError(f"the fit ran out of its {limit_bytes / 2**30:.1f} GB of GPU memory", remedy) from error
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
