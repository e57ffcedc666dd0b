"""Decoders for a frame's colour, depth and confidence images. Sizes are (width, height)."""

import io
import warnings
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np
import OpenEXR
from numpy.typing import NDArray
from PIL import Image

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Pinhole, scale_size_to_long_side
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import compute_local_depth_range, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.lidar import Lidar
from splatlabel.stages.ingest.directory import File

MIN_SIDE_PX, MAX_SIDE_PX = 32, 8192
_MAX_DEPTH_SIDE_PX = 1024  # a higher resolution would only slow down stages that are tuned for LiDAR depth
_MAX_DEPTH_M = 1e7  # high enough to detect wrong units, low enough that products do not overflow
_SATURATED_DEPTH = 65535  # Kinect datasets mark invalid pixels with it
_RELATIVE_EDGE_THRESHOLD = 0.06  # depth range in a 3x3 window, as a fraction of the depth
_ASPECT_RATIO_TOLERANCE = 0.02
_LOW_CONFIDENCE, _MEDIUM_CONFIDENCE, _HIGH_CONFIDENCE = 0, 1, 2


class DepthUnit(NamedTuple):
    """The value of one metre in a depth image, by its type."""

    integer: float = 1000.0
    floating: float = 1.0

    def get_units_per_metre(self, values: NDArray[Any]) -> float:
        return self.floating if values.dtype.kind == "f" else self.integer


def check_size(width: int, height: int) -> None:
    if not MIN_SIDE_PX <= min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise ValueError(f"it is {width}x{height}, and each side must be {MIN_SIDE_PX} to {MAX_SIDE_PX} pixels")


def has_same_aspect_ratio(size: tuple[int, int], reference_size: tuple[int, int]) -> bool:
    (width, height), (reference_width, reference_height) = size, reference_size
    return abs(width * reference_height / (height * reference_width) - 1) <= _ASPECT_RATIO_TOLERANCE


def read_colour_size(file: File) -> tuple[int, int]:
    return file.read(_parse_header_size)


def read_colour_image(file: File, expected_size: tuple[int, int]) -> UInt8Array:
    def decode_colour(content: bytes) -> UInt8Array:
        size = _parse_header_size(content)
        if size != expected_size:
            raise ValueError("it is {}x{}, and the other images are {}x{}".format(*size, *expected_size))
        return codecs.decode_rgb(content)

    return file.read(decode_colour)


def read_depth_values(file: File, colour_size: tuple[int, int]) -> NDArray[Any]:
    """Return (H, W) depth in the file's own unit and type."""
    values = file.read(
        lambda content: _decode_single_channel(file.name, content, raw_dtype="<f4", reference_size=colour_size)
    )
    if values.dtype.itemsize == 1:
        raise InputError(
            f"{file.url}: it has 8 bits per pixel, so it is a visualisation and not metric depth",
            "export the depth as 16-bit PNG, .npy or .exr, which NeRFCapture's offline mode cannot do",
        )
    return values


def read_depth_m(file: File, colour_size: tuple[int, int], unit: DepthUnit) -> Float32Array:
    """Return (H, W) depth in metres, with 0 where invalid."""
    values = read_depth_values(file, colour_size)
    with np.errstate(invalid="ignore", over="ignore"):
        depth_m = values.astype(np.float32) / np.float32(unit.get_units_per_metre(values))
        is_valid = (depth_m > 0) & (depth_m < _MAX_DEPTH_M)
    if values.dtype.kind != "f":
        is_valid &= values != _SATURATED_DEPTH
    return np.where(is_valid, depth_m, np.float32(0))


def read_lidar(
    depth_file: File, confidence_file: File | None, colour_size: tuple[int, int], sensor_range_m: float, unit: DepthUnit
) -> Lidar:
    """Return depth and confidence. Without `confidence_file`, confidence is inferred from the depth."""
    depth_m = read_depth_m(depth_file, colour_size, unit)
    confidence = _read_confidence(confidence_file, get_image_size(depth_m)) if confidence_file else None
    if max(depth_m.shape) > _MAX_DEPTH_SIDE_PX:
        depth_m = resize_nearest(depth_m, scale_size_to_long_side(*get_image_size(depth_m), _MAX_DEPTH_SIDE_PX))
    if confidence is None:
        return Lidar(depth_m, _infer_confidence(depth_m, sensor_range_m))
    return Lidar(depth_m, resize_nearest(confidence, get_image_size(depth_m)))


def resample_lidar(lidar: Lidar, source: Pinhole, target: Pinhole) -> Lidar:
    """Return `lidar`, whose intrinsics are `source`, at the same resolution in the field of view of `target`."""
    target_from_source = target.scale_to_size(*source.size).to_matrix() @ np.linalg.inv(source.to_matrix())
    depth_m, confidence = (
        cv2.warpAffine(image, target_from_source[:2], source.size, flags=cv2.INTER_NEAREST)
        for image in (lidar.depth_m, lidar.confidence)
    )
    return Lidar(np.asarray(depth_m, np.float32), np.asarray(confidence, np.uint8))


def _read_confidence(file: File, depth_size: tuple[int, int]) -> UInt8Array:
    def decode_confidence(content: bytes) -> UInt8Array:
        levels = _decode_single_channel(file.name, content, raw_dtype="u1", reference_size=depth_size)
        if get_image_size(levels) != depth_size or levels.dtype != np.uint8:
            raise ValueError("it is not an 8-bit image of the depth image's size")
        # Polycam stores low as 0, medium as 54 or 127, and high as 255.
        return levels if levels.max() <= _HIGH_CONFIDENCE else (levels > 0).astype(np.uint8) + (levels == 255)

    return file.read(decode_confidence)


def _infer_confidence(depth_m: Float32Array, sensor_range_m: float) -> UInt8Array:
    """Return low confidence beyond `sensor_range_m`, and medium at depth edges, where pixels mix two surfaces."""
    min_depth_m, max_depth_m = compute_local_depth_range(depth_m, 1)
    with np.errstate(over="ignore"):  # inside a hole, the range is between the extremes of float32
        is_edge = max_depth_m - min_depth_m > _RELATIVE_EDGE_THRESHOLD * depth_m
    is_unmeasured = (depth_m == 0) | (depth_m > sensor_range_m)
    return np.select([is_unmeasured, is_edge], [_LOW_CONFIDENCE, _MEDIUM_CONFIDENCE], _HIGH_CONFIDENCE).astype(np.uint8)


def _decode_single_channel(
    file_name: str, content: bytes, *, raw_dtype: str, reference_size: tuple[int, int]
) -> NDArray[Any]:
    """Return an (H, W) array. Record3D's headerless files have `raw_dtype` and the aspect ratio of `reference_size`."""
    suffix = file_name.lower().rpartition(".")[2]
    if suffix in ("depth", "conf"):
        values = _reshape_to_aspect_ratio(np.frombuffer(_decompress_lzfse(content), raw_dtype), *reference_size)
    else:
        values = np.squeeze({"png": _decode_png, "npy": decode_npy, "exr": _decode_exr}[suffix](content))
    if values.ndim != 2 or values.dtype.kind not in "uif":
        raise ValueError("it is not a single-channel image")
    check_size(*get_image_size(values))
    return values


def _parse_header_size(content: bytes) -> tuple[int, int]:
    """Return the size from a JPEG or PNG header, so that an oversized image is rejected before it is allocated."""
    try:
        with warnings.catch_warnings(action="ignore"):
            size = Image.open(io.BytesIO(content), formats=("JPEG", "PNG")).size
    except Image.DecompressionBombError as error:
        raise ValueError(f"it exceeds the limit of {MAX_SIDE_PX} pixels per side") from error
    except OSError as error:
        raise ValueError("it is not a readable image") from error
    check_size(*size)
    return size


def _decode_png(content: bytes) -> NDArray[Any]:
    _parse_header_size(content)
    return codecs.decode_single_channel(content)


def decode_npy(content: bytes) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # NumPy evaluates the header, and propagates any exception from that
        raise ValueError("it is not a readable NumPy array") from error


def _decode_exr(content: bytes) -> NDArray[Any]:
    try:
        min_corner, max_corner = OpenEXR.File(io.BytesIO(content), header_only=True).header()["dataWindow"]
        if (max_corner.astype(np.int64) - min_corner).max() >= MAX_SIDE_PX:
            raise OverflowError
        channels = OpenEXR.File(io.BytesIO(content), separate_channels=True).channels()
        return np.asarray(next(channels[name] for name in ("Z", "R", "Y", *channels) if name in channels).pixels)
    except (RuntimeError, LookupError, StopIteration, ValueError, OverflowError) as error:
        raise ValueError(f"it is not a readable EXR image of at most {MAX_SIDE_PX} pixels per side") from error


def _decompress_lzfse(content: bytes) -> bytes:
    try:
        return bytes(imagecodecs.lzfse_decode(content, out=4 * _MAX_DEPTH_SIDE_PX**2))
    except RuntimeError as error:
        raise ValueError("it is not readable LZFSE data") from error


def _reshape_to_aspect_ratio(values: NDArray[Any], reference_width: int, reference_height: int) -> NDArray[Any]:
    """Infer the size of flat `values`, which Record3D's oldest metadata does not specify."""
    width = round((values.size * reference_width / reference_height) ** 0.5)
    if width == 0 or width * round(width * reference_height / reference_width) != values.size:
        raise ValueError("it is truncated, or does not have the aspect ratio of the colour image")
    return values.reshape(-1, width)
