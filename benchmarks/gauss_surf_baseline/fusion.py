"""The baseline's TSDF mesh, and the ultrawide depth that is ray-cast from it. Imports Open3D."""

from functools import cache
from typing import Any

from benchmarks.accuracy.tsdf import fuse_unweighted_tsdf
from benchmarks.gauss_surf_baseline.inputs import FusedSurface, get_training_camera, resize_bilinear
from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image import codecs
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.views import Views

_FUSED_LONG_SIDE = 1008
_MAX_FUSED_DEPTH_M = 4.0


def fuse_surface(job: Job[Any], *, scale: float) -> FusedSurface:
    views = Views(job)
    depth_table = ImageTableReader(job.fetch_input("depth", artifacts.get_image_table_name("wide")))

    def load_rgbd(frame: Frame) -> tuple[Camera, Float32Array, UInt8Array]:
        size = frame.camera.pinhole.scale_to_long_side(_FUSED_LONG_SIDE).size
        depth_m = resize_bilinear(codecs.decode_depth(depth_table.read(frame.time_ns, "depth")), size)
        valid_mask = (depth_m <= _MAX_FUSED_DEPTH_M) & (resize_nearest(views.read_lidar(frame).confidence, size) > 0)
        return frame.camera, depth_m * valid_mask, resize_colour(views.read_rgb(frame), size)

    frames = views.get_chosen_frames("wide")
    mesh = fuse_unweighted_tsdf(map(load_rgbd, track(frames, "baseline mesh", len(frames))))
    raycaster = Raycaster(mesh)
    raycast_depth_m = cache(lambda frame: raycaster.render_depth(get_training_camera(frame, scale=scale, downscale=1)))
    return FusedSurface(mesh=mesh, get_ultrawide_depth_m=raycast_depth_m)
