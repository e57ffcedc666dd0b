"""Encoders of the files in an export. Images and videos carry location metadata, which must not reach the output."""

import io
import json
import zipfile
from fractions import Fraction

import av
import numpy as np
import OpenEXR
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from splatlabel.common.image import codecs

STREET_ADDRESS = "7 Hidden Lane"
LATITUDE, LONGITUDE = 48.8583701, 2.2944813
JPEG_QUALITY = 92


def get_quaternion(pose):
    """Return the rotation as (x, y, z, w)."""
    return Rotation.from_matrix(pose[:3, :3]).as_quat() if np.isfinite(pose[:3, :3]).all() else [np.nan] * 4


def get_intrinsics(camera):
    return [camera.pinhole.fx, camera.pinhole.fy, camera.pinhole.cx, camera.pinhole.cy]


def to_millimetres(depth_m):
    return np.rint(np.nan_to_num(depth_m, posinf=0) * 1000).clip(0, 65535).astype(np.uint16)


def encode_depth_png(depth_m):
    return codecs.encode_png(to_millimetres(depth_m))


def encode_table(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows).encode()


def encode_json(values):
    return json.dumps(values, default=lambda array: array.tolist()).encode()


def encode_jpeg(rgb):
    """Return a JPEG whose EXIF data has a GPS position, and an orientation that readers must ignore."""
    exif = Image.Exif()
    stream = io.BytesIO()
    exif[ExifTags.Base.ImageDescription] = f"{STREET_ADDRESS} {LATITUDE}"
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSLatitude: (LATITUDE, 0.0, 0.0)}
    Image.fromarray(rgb).save(stream, "JPEG", quality=JPEG_QUALITY, exif=exif)
    return stream.getvalue()


def encode_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def encode_exr(depth_m):
    stream = io.BytesIO()
    header = {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}
    OpenEXR.File(header, {"R": np.ascontiguousarray(depth_m)}).write(stream)
    return stream.getvalue()


def encode_zip(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def write_video(path, rgbs, *, first_pts=0, ticks=None, b_frames=False):
    """Write HEVC whose timestamps at 60 Hz are `ticks`, or else a counter. An edit list hides negative ones."""
    parameters = f"log-level=none:pools=1:frame-threads=1:bframes={3 if b_frames else 0}:b-adapt=0:scenecut=0"
    is_mp4 = path.suffix == ".mp4"
    with av.open(str(path), "w", options={"movflags": "use_metadata_tags"} if is_mp4 else {}) as container:
        container.metadata["location"] = f"{LATITUDE:+011.7f}{LONGITUDE:+012.7f}/"
        container.metadata["comment"] = STREET_ADDRESS
        stream = container.add_stream("libx265", 60, {"preset": "ultrafast", "qp": "12", "x265-params": parameters})
        stream.codec_context.height, stream.codec_context.width = rgbs[0].shape[:2]
        stream.codec_context.pix_fmt = "yuv420p"
        if is_mp4:
            stream.codec_context.codec_tag = "hvc1"
        for pts, rgb in enumerate(rgbs, first_pts) if ticks is None else zip(ticks, rgbs, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
            frame.pts, frame.time_base = pts, Fraction(1, 60)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
