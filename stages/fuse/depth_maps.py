"""The static scene's depth in each wide training view: calibrated, masked, refined by stereo, and filtered."""

from collections.abc import Callable

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import apply_mask, get_image_size
from splatlabel.common.image.resize import resize_colour
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.scan.calibrated_views import CalibratedViews
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.image_table import ImageTableReader, ImageTableRow, write_image_table
from splatlabel.common.stereo.estimator import StereoEstimator
from splatlabel.common.stereo.reference import DepthPrior
from splatlabel.stages.fuse import FuseSettings
from splatlabel.stages.fuse.depth_filter import MultiViewDepthFilter
from splatlabel.stages.fuse.scene_masks import SceneMasks

_PER_FRAME_ERROR = 0.005


def filter_depth_maps(job: Job[FuseSettings], views: CalibratedViews, masks: SceneMasks) -> ImageTableReader:
    """Return a scratch table with the `depth` of each wide training view."""
    frames = views.get_training_frames("wide")
    input_table = ImageTableReader(job.fetch_input("depth", artifacts.get_image_table_name("wide")))
    estimator = StereoEstimator(views)

    def compute_candidates(frame: Frame) -> dict[str, Float32Array]:
        depth_m = views.correct_depth(frame, codecs.decode_depth(input_table.read(frame.time_ns, "depth")))
        depth_m = masks.remove_excluded_depth(frame, depth_m)
        if not job.settings.sweep:
            return {"depth": depth_m, "stereo": np.zeros_like(depth_m)}
        refined_m, is_changed, _ = estimator.refine_depth(frame, _create_prior(views, frame, depth_m))
        return {"depth": np.where(is_changed, depth_m, refined_m), "stereo": apply_mask(refined_m, is_changed)}

    def write_table(
        name: str, columns: list[str], compute: Callable[[Frame], dict[str, Float32Array]]
    ) -> ImageTableReader:
        def encode_row(frame: Frame) -> ImageTableRow:
            return frame.time_ns, {column: codecs.encode_depth(depth_m) for column, depth_m in compute(frame).items()}

        path = job.scratch_directory / f"fuse/{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_image_table(path, columns, track(parallel_map(encode_row, frames), name, len(frames)))
        return ImageTableReader(path)

    depth_filter = MultiViewDepthFilter(views, write_table("stereo", ["depth", "stereo"], compute_candidates), frames)
    return write_table("filter", ["depth"], lambda frame: {"depth": depth_filter.filter_depth_m(frame)})


def _create_prior(views: CalibratedViews, frame: Frame, depth_m: Float32Array) -> DepthPrior:
    """Moving pixels and mirrors need no mask, because they are holes in `depth_m`."""
    empty_mask = np.zeros(depth_m.shape, np.bool_)
    return DepthPrior(
        rgb=resize_colour(views.read_rgb(frame), get_image_size(depth_m)),
        depth_m=depth_m,
        relative_error=np.full_like(depth_m, _PER_FRAME_ERROR),
        lidar=views.read_lidar(frame),
        moving_mask=empty_mask,
        fixed_mask=empty_mask,
    )
