"""Writers that export a simulated scene in the layouts of public datasets and tools, in the scene's world frame.

Frames are numbered at 30 Hz where a layout has no timestamps, as in a subsampled copy.
"""

import zlib
from functools import partial

import imagecodecs
import numpy as np

from splatlabel.common.image import codecs
from tests.support.export_files import (
    encode_depth_png,
    encode_jpeg,
    encode_json,
    encode_table,
    get_intrinsics,
    get_quaternion,
    to_millimetres,
    write_files,
    write_video,
)

TUM_START_S = 1305031102.175304


def encode_scaled_depth(depth_m, units_per_metre):
    return codecs.encode_png(np.rint(depth_m * units_per_metre).clip(0, 65535).astype(np.uint16))


def write_transforms(directory, scene, *, dialect="nerfstudio"):
    """Write `transforms.json`. `unlisted` has no depth paths, and `nerfstudio` lists its frames in arbitrary order."""
    files = {}
    frames = []
    is_splatam = dialect == "splatam"
    for index, _, camera, rgb, lidar in scene.iter_frames():
        colour_path, depth_path = {
            "splatam": (f"rgb/{index}.png", f"depth/{index}.png"),
            "spectacular": (f"./images/frame_{index:05}.jpg", f"./images/depth_{index:05}.png"),
        }.get(dialect, (f"images/frame_{index:05}.jpg", f"depths/frame_{index:05}.png"))
        files[colour_path] = codecs.encode_png(rgb) if is_splatam else encode_jpeg(rgb)
        files[depth_path] = encode_scaled_depth(lidar.depth_m, 6553.5 if is_splatam else 1000)
        fx, fy, cx, cy = get_intrinsics(camera) + np.array([0, 0, 0.5, 0.5]) * (not is_splatam)
        depth_key = {"splatam": "depth_path", "unlisted": "unknown_key"}.get(dialect, "depth_file_path")
        frames.append(
            {"file_path": colour_path, depth_key: depth_path, "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy}
            | {"transform_matrix": camera.world_from_camera * [1, -1, -1, 1]}
        )
    width, height = scene.cameras[0].pinhole.size
    metadata = {"w": float(width), "h": height, "frames": frames} | {
        "splatam": {"integer_depth_scale": 10 / 65535},
        "spectacular": {"k1": 0, "k2": 0, "p1": 0, "p2": 0, "orientation_override": "none"},
        "nerfstudio": {"camera_model": "OPENCV", "frames": frames[1::2] + frames[::2]},
    }.get(dialect, {})
    name = "transformations_colmap.json" if dialect == "mushroom" else "transforms.json"
    return write_files(directory, files | {name: encode_json(metadata)})


def write_scannet(directory, scene):
    files = {}
    for _, time_s, camera, rgb, lidar in scene.iter_frames():
        number = round(30 * time_s)
        files[f"color/{number}.jpg"] = encode_jpeg(rgb)
        files[f"depth/{number}.png"] = encode_depth_png(lidar.depth_m)
        files[f"pose/{number}.txt"] = encode_table(np.nan_to_num(camera.world_from_camera, nan=-np.inf), " ")
    pinhole = scene.cameras[0].pinhole
    for name, size in (("color", pinhole.size), ("depth", scene.lidars[0].depth_m.shape[::-1])):
        matrix = np.eye(4)
        matrix[:3, :3] = pinhole.scale_to_size(*size).to_matrix()
        files[f"intrinsic/intrinsic_{name}.txt"] = encode_table(matrix, " ")
    return write_files(directory, files)


def write_3dmatch(directory, scene):
    files = {"camera-intrinsics.txt": encode_table(scene.cameras[0].pinhole.to_matrix(), "\t ")}
    for _, time_s, camera, rgb, lidar in scene.iter_frames():
        prefix = f"seq-01/frame-{round(30 * time_s):06}"
        files[f"{prefix}.color.png"] = codecs.encode_png(rgb)
        files[f"{prefix}.depth.png"] = encode_depth_png(lidar.depth_m)
        files[f"{prefix}.pose.txt"] = encode_table(camera.world_from_camera, "\t").replace(b"\n", b"\t\r\n")
    return write_files(directory, files)


def write_tum(directory, scene):
    files = {"intrinsics.csv": encode_table([["fx", "fy", "cx", "cy"], get_intrinsics(scene.cameras[0])], ",")}
    tables = {name: [["#", name], ["#", "timestamp"]] for name in ("rgb", "depth", "groundtruth")}
    for index, time_s, camera, rgb, lidar in scene.iter_frames():
        images = {"rgb": codecs.encode_png(rgb), "depth": encode_scaled_depth(lidar.depth_m, 5000)}
        for name, offset_s in (("rgb", 0), ("depth", (0.012, -0.015)[index % 2])):
            timestamp = f"{TUM_START_S + time_s + offset_s:.6f}"
            tables[name].append([timestamp, f"{name}/{timestamp}.png"])
            files[f"{name}/{timestamp}.png"] = images[name]
        pose_values = [*camera.position, *get_quaternion(camera.world_from_camera)]
        tables["groundtruth"].append([f"{TUM_START_S + time_s:.4f}", *pose_values])
    return write_files(directory, files | {f"{name}.txt": encode_table(rows, " ") for name, rows in tables.items()})


def write_replica(directory, scene):
    pinhole = scene.cameras[0].pinhole
    camera = {"w": pinhole.width, "h": pinhole.height, "scale": 6553.5}
    camera |= zip(("fx", "fy", "cx", "cy"), get_intrinsics(scene.cameras[0]), strict=True)
    files = {"cam_params.json": encode_json({"camera": camera})}
    poses = []
    for _, time_s, camera, rgb, lidar in scene.iter_frames():
        number = round(30 * time_s)
        poses += [np.eye(4).ravel()] * (number - len(poses)) + [camera.world_from_camera.ravel()]
        files[f"room0/results/frame{number:06}.jpg"] = encode_jpeg(rgb)
        files[f"room0/results/depth{number:06}.png"] = encode_scaled_depth(lidar.depth_m, 6553.5)
    return write_files(directory, files | {"room0/traj.txt": encode_table(poses, " ")})


def write_scannetpp(directory, scene, *, depth="lz4", video="rgb.mkv"):
    """`depth` is `lz4`, `deflate`, `stream` or `png`. Without `video`, the colour frames are extracted."""
    files = {}
    records = {}
    for index, time_s, camera, rgb, lidar in scene.iter_frames():
        name = f"frame_{index:06}"
        pose = camera.world_from_camera * [1.02, 1.02, 1.02, 1]
        records[name] = {"timestamp": 5000 + time_s, "intrinsic": camera.pinhole.to_matrix(), "aligned_pose": pose}
        if not video:
            files[f"rgb/{name}.jpg"] = encode_jpeg(rgb)
        if depth == "png":
            files[f"depth/{name}.png"] = encode_depth_png(lidar.depth_m)
    if depth != "png":
        files["depth.bin"] = _pack_depths([lidar.depth_m for lidar in scene.lidars], depth)
    write_files(directory / "iphone", files | {"pose_intrinsic_imu.json": encode_json(records)})
    if video:
        write_video(directory / "iphone" / video, scene.rgbs)
    return write_files(directory, {"dslr/nerfstudio/transforms.json": b"{}"})


def _pack_depths(depths_m, compression):
    deflate = partial(zlib.compress, level=1, wbits=-zlib.MAX_WBITS)
    if compression == "stream":
        return deflate(np.array(depths_m, "<f4").tobytes())
    blocks = [
        imagecodecs.lz4_encode(to_millimetres(depth_m).tobytes())
        if compression == "lz4"
        else deflate(depth_m.tobytes())
        for depth_m in depths_m
    ]
    return b"".join(len(block).to_bytes(4, "little") + block for block in blocks)


WRITERS = {
    **{
        dialect: partial(write_transforms, dialect=dialect)
        for dialect in ("nerfstudio", "unlisted", "splatam", "spectacular", "mushroom")
    },
    "scannet": write_scannet,
    "3dmatch": write_3dmatch,
    "tum": write_tum,
    "replica": write_replica,
    "scannetpp": write_scannetpp,
    "scannetpp-deflate": partial(write_scannetpp, depth="deflate", video="rgb.mp4"),
    "scannetpp-stream": partial(write_scannetpp, depth="stream", video=None),
    "scannetpp-extracted": partial(write_scannetpp, depth="png", video=None),
}
