"""Writing a scan as the corpus's source layers (schema v1), for `ingest` and the simulator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
import rerun as rr
from rerun.chunk import Chunk
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.geometry.distortion import LensDistortion
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.rrd import entities, video, writer
from splatlabel.common.scan.lidar import Lidar

_VIDEO_SAMPLES_PER_CHUNK = 60


@dataclass(frozen=True, kw_only=True, eq=False)
class RecordedCamera:
    samples: Iterable[video.VideoSample]
    """Like the iterables of `Recording`, it is consumed once, during writing."""
    codec: int = video.AV1
    pinhole_times_ns: Int64Array
    pinholes: Sequence[Pinhole]
    rig_from_camera: Float64Array
    """(4, 4), in metres."""
    lens: LensDistortion | None = None
    frame_names: Mapping[int, str] = field(default_factory=dict)
    """Each frame's name in the original export, by timestamp in nanoseconds."""
    valid_mask: BoolArray | None = None
    """(H, W), false on the images' black border."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Recording:
    segment: str
    world_up: Float64Array
    properties: Mapping[str, object]
    pose_times_ns: Int64Array
    world_from_rig: Float64Array
    """(N, 4, 4) at `pose_times_ns`, in metres."""
    cameras: Mapping[str, RecordedCamera]
    """`wide`, and `ultrawide` if there is one."""
    lidar_size: tuple[int, int]
    """(width, height)."""
    lidar: Iterable[tuple[int, Lidar]]
    """(time_ns, frame) pairs."""
    laser_depths_m: Iterable[tuple[int, Float32Array]] = ()
    """(time_ns, ground-truth depth) pairs, registered to the wide camera."""
    user_masks: Iterable[tuple[int, BoolArray]] = ()
    """(time_ns, mask) pairs. A mask has the wide camera's field of view, and is true on moving pixels."""
    stationary_spans_ns: Sequence[tuple[int, int]] = ()
    """The first and last time of each run of poses that are identical because the camera was stationary."""


def write_source_layers(scan: Recording, get_layer_path: Callable[[str], Path]) -> None:
    chunks_by_layer = {
        "calibration": _generate_calibration_chunks(scan),
        "depth": _generate_depth_chunks(scan),
        **{f"video_{name}": _generate_video_chunks(name, camera) for name, camera in scan.cameras.items()},
        "base": _generate_base_chunks(scan),  # last, because discovery lists scans by this layer
    }
    for layer, chunks in chunks_by_layer.items():
        writer.write_layer(get_layer_path(layer), scan.segment, chunks)


def _generate_base_chunks(scan: Recording) -> Iterator[Chunk]:
    schema_version = "arkitscenes:v1"
    yield writer.make_world_axes_chunk(scan.world_up)
    rig = rr.AnyValues(schema_version=schema_version, reference="cam_00", num_cameras=len(scan.cameras))
    yield writer.make_static_chunk(entities.RIG, rig)
    for name in scan.cameras:
        yield writer.make_static_chunk(entities.CAMERA[name], rr.AnyValues(name=name, kind="rgb"))
    for name, value in {"video_id": scan.segment, "schema_version": schema_version, **scan.properties}.items():
        yield Chunk.from_property(name, rr.AnyValues(value=str(value)))


def _generate_calibration_chunks(scan: Recording) -> Iterator[Chunk]:
    yield writer.make_pose_chunk(entities.RIG, scan.pose_times_ns, scan.world_from_rig)
    if scan.stationary_spans_ns:
        spans_ns = np.array(scan.stationary_spans_ns, np.int64).ravel()
        yield writer.make_static_chunk(entities.RIG, rr.AnyValues(stationary_spans_ns=spans_ns))
    for name, camera in scan.cameras.items():
        quaternion = rr.Quaternion(xyzw=Rotation.from_matrix(camera.rig_from_camera[:3, :3]).as_quat())
        extrinsics = rr.Transform3D(translation=camera.rig_from_camera[:3, 3], quaternion=quaternion)
        yield writer.make_static_chunk(entities.CAMERA[name], extrinsics)
        yield writer.make_pinhole_chunk(entities.get_pinhole_entity(name), camera.pinhole_times_ns, camera.pinholes)
        if camera.valid_mask is not None:
            # A plain blob, because the viewer would draw an image archetype over the video.
            mask_blob = writer.make_blob_array([codecs.encode_png(camera.valid_mask * np.uint8(255))])
            yield writer.make_static_chunk(entities.get_valid_mask_entity(name), rr.AnyValues(png=mask_blob))
        if camera.lens:
            yield writer.make_static_chunk(entities.get_pinhole_entity(name), _make_lens_components(camera.lens))
    wide = scan.cameras["wide"]
    lidar_pinholes = [pinhole.scale_to_size(*scan.lidar_size) for pinhole in wide.pinholes]
    yield writer.make_pinhole_chunk(entities.LOWRES_PINHOLE, wide.pinhole_times_ns, lidar_pinholes)


def _make_lens_components(lens: LensDistortion) -> rr.AnyValues:
    values = {
        "simplecv.components.DistortionModel": "brown_conrady",  # v1 uses this name for Apple's polynomial too
        entities.LENS_COEFFICIENTS: pa.array([lens.coefficients], pa.list_(pa.float32())),
        "distortion_center_xy": np.array(lens.centre_xy),
        "reference_dimensions_wh": np.array(lens.reference_wh),
    }
    return rr.AnyValues(**values)


def _generate_video_chunks(name: str, camera: RecordedCamera) -> Iterator[Chunk]:
    entity = entities.get_video_entity(name)
    yield writer.make_static_chunk(entity, rr.VideoStream(codec=rr.VideoCodec(camera.codec)))
    for batch in batched(camera.samples, _VIDEO_SAMPLES_PER_CHUNK):
        times_ns = [sample.time_ns for sample in batch]
        packets = writer.make_blob_array([sample.packet for sample in batch])
        columns = rr.VideoStream.columns(sample=packets, is_keyframe=[sample.is_keyframe for sample in batch])
        yield writer.make_temporal_chunk(entity, times_ns, columns)
        if named_times_ns := [time_ns for time_ns in times_ns if time_ns in camera.frame_names]:
            names = [camera.frame_names[time_ns] for time_ns in named_times_ns]
            yield writer.make_temporal_chunk(entity, named_times_ns, rr.AnyValues.columns(frame_name=names))


def _generate_depth_chunks(scan: Recording) -> Iterator[Chunk]:
    for batch in batched(scan.lidar, writer.IMAGES_PER_CHUNK):
        times_ns, frames = zip(*batch, strict=True)
        depth_rows = [(time_ns, codecs.encode_depth(frame.depth_m)) for time_ns, frame in batch]
        yield from writer.make_image_chunks(entities.LIDAR, "depth", depth_rows)
        width, height = get_image_size(frames[0].confidence)
        image_format = rr.components.ImageFormat(width=width, height=height, channel_datatype="U8")
        buffers = writer.make_blob_array([frame.confidence.tobytes() for frame in frames])
        columns = rr.SegmentationImage.columns(buffer=buffers, format=[image_format] * len(batch))
        yield writer.make_temporal_chunk(entities.LIDAR_CONFIDENCE, times_ns, columns)
    laser_rows = ((time_ns, codecs.encode_depth(depth_m)) for time_ns, depth_m in scan.laser_depths_m)
    yield from writer.make_image_chunks(entities.LASER, "depth", laser_rows)
    yield from _generate_user_mask_chunks(scan.user_masks)


def _generate_user_mask_chunks(masks: Iterable[tuple[int, BoolArray]]) -> Iterator[Chunk]:
    for batch in batched(masks, writer.IMAGES_PER_CHUNK):
        times_ns = [time_ns for time_ns, _ in batch]
        # Plain blobs, like the valid mask.
        blobs = writer.make_blob_array([codecs.encode_png(mask * np.uint8(255)) for _, mask in batch])
        (component,) = rr.AnyValues(png=blobs).as_component_batches()
        yield writer.make_temporal_chunk(entities.USER_MASK, times_ns, [component.partition([1] * len(batch))])
