"""The image tables of `fuse`: the depth targets of `fit`, and the pixel classes."""

from collections.abc import Callable, Mapping, Sequence

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image import codecs
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import CAMERAS, Frame
from splatlabel.common.scan.image_table import ImageTableReader, ImageTableRow, write_image_table
from splatlabel.common.scan.pixel_classes import CLASS_COLUMN
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse import FuseSettings
from splatlabel.stages.fuse.scene_masks import SceneMasks
from splatlabel.stages.fuse.specular_region import SpecularRegion


def write_wide_depth(
    job: Job[FuseSettings], views: Views, filtered_depth: ImageTableReader, patches: Sequence[SpecularRegion]
) -> None:
    """Write the depth that was fused, overlaid with the specular `patches`."""

    def encode_row(frame: Frame) -> ImageTableRow:
        blob = filtered_depth.read(frame.time_ns, "depth")
        if visible_patches := [patch for patch in patches if patch.is_visible_in(frame)]:
            depth_m = codecs.decode_depth(blob)
            for patch in visible_patches:
                depth_m = patch.overlay_depth(frame, depth_m)
            blob = codecs.encode_depth(depth_m)
        return frame.time_ns, {"depth": blob}

    rows = parallel_map(encode_row, views.get_training_frames("wide"))
    write_image_table(job.create_output_path(artifacts.get_image_table_name("wide")), ["depth"], rows)


def write_ultrawide_depth(
    job: Job[FuseSettings], views: Views, get_raycaster: Callable[[], Raycaster], stereo_depth: Mapping[int, bytes]
) -> None:
    """Write the depth of the mesh in the selected ultrawide views, and the keyframes' encoded `stereo_depth`."""
    if frames := views.get_chosen_frames("ultrawide"):
        raycaster = get_raycaster()

        def encode_row(frame: Frame) -> ImageTableRow:
            images = {"depth": codecs.encode_depth(raycaster.render_depth(frame.camera))}
            if frame.time_ns in stereo_depth:
                images[artifacts.STEREO_DEPTH_COLUMN] = stereo_depth[frame.time_ns]
            return frame.time_ns, images

        rows = track(parallel_map(encode_row, frames), "ray-cast", len(frames))
        path = job.create_output_path(artifacts.get_image_table_name("ultrawide"))
        write_image_table(path, ["depth", artifacts.STEREO_DEPTH_COLUMN], rows)


def write_pixel_classes(
    job: Job[FuseSettings],
    views: Views,
    masks: SceneMasks,
    regions: Sequence[SpecularRegion],
    get_raycaster: Callable[[], Raycaster],
) -> None:
    """Write the classes of every frame that has a pixel that is not static."""
    raycaster = (
        get_raycaster() if any(not frame.chosen or frame.stream == "ultrawide" for frame in views.frames) else None
    )

    def encode_row(frame: Frame) -> ImageTableRow:
        if frame.stream == "wide" and frame.chosen:
            classes = masks.classify_selected_frame(frame, regions)
        else:
            assert raycaster
            classes = masks.classify_frame_without_lidar(frame, regions, raycaster)
        return frame.time_ns, {CLASS_COLUMN: codecs.encode_png(classes)} if classes.any() else {}

    for stream in CAMERAS:
        rows = parallel_map(encode_row, (frame for frame in views.frames if frame.stream == stream))
        path = job.create_output_path(artifacts.get_class_table_name(stream))
        write_image_table(path, [CLASS_COLUMN], ((time_ns, images) for time_ns, images in rows if images))
