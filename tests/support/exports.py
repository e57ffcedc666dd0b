"""Writers that export a simulated scene in each app's format.

The writers follow the formats' specifications and have no code in common with the readers, so each checks the other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cv2
import imagecodecs
import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.image import codecs
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from tests.support.export_files import (
    LATITUDE,
    LONGITUDE,
    STREET_ADDRESS,
    encode_depth_png,
    encode_exr,
    encode_jpeg,
    encode_json,
    encode_npy,
    encode_table,
    encode_zip,
    get_intrinsics,
    get_quaternion,
    to_millimetres,
    write_files,
    write_video,
)

Y_UP_FROM_Z_UP = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
POLYCAM_OFFSET_M = np.array([0.3, 0.0, -0.2])  # uncorrected minus corrected positions, in the export's world
START_UPTIME_S = 999.887  # the clock gains a digit during the scan, so lexicographic order is not time order
SCANNERAPP_START_S = 402897.25
VIDEO_ID = "41069021"

_LOCATION_FIELDS = {"latitude": LATITUDE, "gpsLatitude": LATITUDE, "gpsLongitude": LONGITUDE, "address": STREET_ADDRESS}
_OPENCV_FROM_OPENGL = np.diag([1.0, -1, -1, 1])


@dataclass(frozen=True, eq=False)
class ExportScene:
    times_s: list
    cameras: list
    """OpenCV axes, in a world with z up."""
    rgbs: list
    lidars: list
    """Depth in whole millimetres."""
    laser_depths_m: dict
    """By frame index, for a few frames."""

    def iter_frames(self):
        """Yield (index, time_s, camera, rgb, lidar) for each frame."""
        return zip(range(len(self.times_s)), self.times_s, self.cameras, self.rgbs, self.lidars, strict=True)


def create_scene(*, frame_count=24, period_s=0.2, size=320, seed=6, roll=None):
    """Render a scene. `roll` maps a time to an additional rotation about the optical axis, in radians."""

    class RolledRig(Rig):
        def get_true_camera(self, time_s):
            camera = super().get_true_camera(time_s)
            rotation_offset = make_se3_matrix(Rotation.from_rotvec([0, 0, roll(time_s)]), np.zeros(3))
            return replace(camera, world_from_camera=camera.world_from_camera @ rotation_offset)

    rig = (RolledRig if roll else Rig)(Simulation(seed=seed, size=size, drift=0))
    times_s = [index * period_s for index in range(frame_count)]
    return ExportScene(
        times_s,
        [rig.get_true_camera(time_s) for time_s in times_s],
        [rig.render_wide(time_s) for time_s in times_s],
        [
            replace(lidar, depth_m=to_millimetres(lidar.depth_m) / np.float32(1000))
            for lidar in map(rig.render_lidar, times_s)
        ],
        {
            index: rig.render_laser_depth_m(times_s[index])
            for index in sorted({frame_count // 4, frame_count // 2, 3 * frame_count // 4})
        },
    )


def write_stray(directory, scene, *, layout="2025", b_frames=False, first_frame="kept"):
    columns = {"2021": slice(2, 9), "2022": slice(9), "2025": slice(None)}[layout]
    header = "timestamp frame x y z qx qy qz qw fx fy cx cy distortion_center_x distortion_center_y"
    rows = [header.split()]
    files = {}
    for index, time_s, camera, _, lidar in scene.iter_frames():
        pose = Y_UP_FROM_Z_UP @ camera.world_from_camera
        name = f"{index:06}"
        rows.append(
            [START_UPTIME_S + time_s, name, *pose[:3, 3], *get_quaternion(pose), *get_intrinsics(camera), "", ""]
        )
        if layout == "2021":
            files[f"depth/{name}.npy"] = encode_npy(to_millimetres(lidar.depth_m))
        else:
            files[f"depth/{name}.png"] = encode_depth_png(lidar.depth_m)
            files[f"confidence/{name}.png"] = codecs.encode_png(lidar.confidence)
    files["odometry.csv"] = encode_table([row[columns] for row in rows], ", ")
    files["camera_matrix.csv"] = encode_table(scene.cameras[-1].pinhole.to_matrix(), ", ").rstrip()
    if layout != "2021":
        files["imu.csv"] = _encode_stray_imu(scene, units_per_g=1.0 if layout == "2025" else 9.81)
    write_files(directory, files)
    rgbs = scene.rgbs[1:] if first_frame == "missing" else scene.rgbs
    first_pts = {"kept": 0, "hidden": -1, "missing": 0}[first_frame]
    write_video(directory / "rgb.mp4", rgbs, first_pts=first_pts, b_frames=b_frames)
    return directory


def _encode_stray_imu(scene, *, units_per_g):
    """Return `imu.csv` with only gravity, at 100 Hz. The device's x, y and z are the camera's -y, -x and -z."""
    rows = [["timestamp", "a_x", "a_y", "a_z", "alpha_x", "alpha_y", "alpha_z"]]
    for time_s in np.arange(0.003, scene.times_s[-1], 0.01):
        nearest = scene.cameras[np.abs(np.array(scene.times_s) - time_s).argmin()]
        up = np.nan_to_num(nearest.world_from_camera[2, :3])
        rows.append([START_UPTIME_S + time_s, *(units_per_g * up[[1, 0, 2]]), 0.0, 0.0, 0.0])
    return encode_table(rows, ", ")


def write_polycam(directory, scene, *, corrected=True, uncorrected=True, medium_confidence=127):
    # This transform applies to the mesh, not to the poses.
    alignment = make_se3_matrix(Rotation.from_rotvec([0, 2.3, 0]), np.array([-0.2, 0.1, 0.4]))
    files = {
        "mesh_info.json": encode_json({"alignmentTransform": alignment.T.ravel(), "yAlignmentRotation": 2.3}),
        "raw.glb": b"glTF\x02\0\0\0\x0c\0\0\0",
        "thumbnail.jpg": encode_jpeg(scene.rgbs[0][::4, ::4]),
    }
    for _, time_s, camera, rgb, lidar in scene.iter_frames():
        timestamp = _get_polycam_timestamp_us(time_s)
        pose = _get_arkit_pose(camera)
        frame = {
            f"depth/{timestamp}.png": encode_depth_png(lidar.depth_m),
            f"depth/{timestamp}.Clean.png": encode_depth_png(lidar.depth_m / 2),
            f"location/{timestamp}.json": encode_json(_LOCATION_FIELDS),
        }
        if corrected:
            frame[f"corrected_images/{timestamp}.jpg"] = encode_jpeg(add_pincushion_border(rgb))
            frame[f"corrected_cameras/{timestamp}.json"] = _encode_polycam_camera(camera, pose, timestamp)
            frame[f"corrected_depth/{timestamp}.png"] = encode_depth_png(lidar.depth_m.repeat(2, 0).repeat(2, 1) / 2)
            pose[:3, 3] += POLYCAM_OFFSET_M
        if uncorrected:
            frame[f"images/{timestamp}.jpg"] = encode_jpeg(rgb)
            frame[f"cameras/{timestamp}.json"] = _encode_polycam_camera(camera, pose, timestamp)
            frame[f"confidence/{timestamp}.png"] = codecs.encode_png(
                np.uint8([0, medium_confidence, 255])[lidar.confidence]
            )
            frame[f"confidence/{timestamp}.Clean.png"] = codecs.encode_png(np.zeros_like(lidar.confidence))
        files |= {f"keyframes/{name}": content for name, content in frame.items()}
    write_files(directory, files)
    write_video(directory / "polycam.mp4", scene.rgbs[:1])
    return directory


def _get_polycam_timestamp_us(time_s):
    return round((START_UPTIME_S + time_s) * 1e6)


def _encode_polycam_camera(camera, pose, timestamp):
    values = {name: getattr(camera.pinhole, name) for name in ("fx", "fy", "cx", "cy", "width", "height")}
    values |= {f"t_{row}{column}": pose[row, column] for column in range(4) for row in range(3)}
    return encode_json(values | {"timestamp": timestamp, "blur_score": 90.5, "manual_keyframe": False, "neighbors": []})


def add_pincushion_border(rgb):
    """Add a black border that tapers from 1% of the width at the middle of each edge to zero at the corners."""
    height, width = rgb.shape[:2]
    y, x = np.mgrid[:height, :width] + 0.5
    inset_x, inset_y = (0.04 * width * fraction * (1 - fraction) for fraction in (y / height, x / width))
    inside = (np.minimum(x, width - x) > inset_x) & (np.minimum(y, height - y) > inset_y)
    return rgb * inside[..., None]


def write_record3d(directory, scene, *, variant="r3d", legacy=False):
    """Write an `r3d` or `exr` export. EXR depth is float16, with errors of up to 1 mm below 4 m and 2 mm below 8 m."""
    world_from_scene = _get_first_camera_from_scene(scene) if legacy else Y_UP_FROM_Z_UP
    pinhole = scene.cameras[0].pinhole
    poses = [_get_arkit_pose(camera, world_from_scene) for camera in scene.cameras]
    metadata = {
        "w": pinhole.width,
        "h": pinhole.height,
        "fps": max(1, round(1 / np.median(np.diff(scene.times_s)))) if legacy and len(poses) > 1 else 60,
        "K": pinhole.to_matrix().T.ravel(),
        "poses": [[*get_quaternion(pose), *pose[:3, 3]] for pose in poses],
    }
    if not legacy:
        metadata |= _LOCATION_FIELDS | {
            "dh": scene.lidars[0].depth_m.shape[0],
            "dw": scene.lidars[0].depth_m.shape[1],
            "cameraType": 1,
            "initPose": [0, 0, 0, 1, 0, 0, 0],
            "frameTimestamps": scene.times_s,
            "perFrameIntrinsicCoeffs": [get_intrinsics(camera) for camera in scene.cameras],
        }
    if variant == "exr":
        files = {"metadata.json": encode_json(metadata)}
        for index, _, _, rgb, lidar in scene.iter_frames():
            files |= {
                f"rgb/{index}.jpg": encode_jpeg(rgb),
                f"depth/{index}.exr": encode_exr(lidar.depth_m.astype(np.float16)),
            }
        write_files(directory / "EXR_RGBD", files)
        return directory
    files = {"metadata": encode_json(metadata), "icon": encode_jpeg(scene.rgbs[0][::4, ::4]), "sound.m4a": b""}
    for index, _, _, rgb, lidar in scene.iter_frames():
        files[f"rgbd/{index}.jpg"] = encode_jpeg(rgb)
        files[f"rgbd/{index}.depth"] = imagecodecs.lzfse_encode(lidar.depth_m.astype("<f4").tobytes())
        files[f"rgbd/{index}.conf"] = imagecodecs.lzfse_encode(lidar.confidence.tobytes())
    path = directory.with_suffix(".r3d")
    write_files(path.parent, {path.name: encode_zip(files)})
    return path


def _get_first_camera_from_scene(scene):
    """Return the transform to the frame of the first tracked camera, with OpenGL axes."""
    poses = (camera.world_from_camera for camera in scene.cameras)
    return np.linalg.inv(next((pose for pose in poses if np.isfinite(pose).all()), np.eye(4)) @ _OPENCV_FROM_OPENGL)


def write_scannerapp(directory, scene, *, jpeg_interval=1):
    info = {"appVersionString": "1.9.7", "captureMode": 1, "numImages": len(scene.times_s), "title": STREET_ADDRESS}
    files = {
        "info.json": encode_json(info | _LOCATION_FIELDS),
        "thumb_00000.jpg": encode_jpeg(scene.rgbs[0][::4, ::4]),
        "export.obj": b"v 0 0 0\n",
    }
    for index, time_s, camera, rgb, lidar in scene.iter_frames():
        values = {
            "frame_index": index,
            "time": SCANNERAPP_START_S + time_s,
            "intrinsics": camera.pinhole.to_matrix().ravel(),
            "cameraPoseARFrame": [*_get_arkit_pose(camera)[:3].ravel(), 0, 0, 0, 0.99999988079071045],
            "exposureDuration": 1 / 61,
            "motionQuality": 1,
        }
        files[f"frame_{index:05}.json"] = encode_json(values | _LOCATION_FIELDS)
        files[f"depth_{index:05}.png"] = encode_depth_png(lidar.depth_m)
        files[f"conf_{index:05}.png"] = codecs.encode_png(lidar.confidence)
        if index % jpeg_interval == 0:
            files[f"frame_{index:05}.jpg"] = encode_jpeg(rgb)
    return write_files(directory, files)


def write_arkitscenes(directory, scene, *, zipped=False, vga=True):
    """Write a raw capture in which `vga_wide` and `highres_depth` have the scene's resolutions."""
    assets = {}
    trajectory = []

    def add_file(asset, time_s, content, extension="png"):
        assets.setdefault(asset, {})[f"{asset}/{_get_arkitscenes_stem(directory.name, time_s)}.{extension}"] = content

    def add_colour(asset, time_s, rgb, camera, *, delay_s=0.0):
        add_file(asset, time_s, codecs.encode_png(rgb))
        pincam = encode_table([[*camera.pinhole.size, *get_intrinsics(camera)]], " ").rstrip()
        add_file(f"{asset}_intrinsics", time_s + delay_s, pincam, "pincam")

    for index, time_s, camera, rgb, lidar in scene.iter_frames():
        time_s = round(time_s, 3)
        size = lidar.depth_m.shape[::-1]
        delay_s = (0, 0.001, 0, -0.001)[index % 4]
        lowres_rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
        add_colour("lowres_wide", time_s, lowres_rgb, camera.scale_to_size(*size), delay_s=delay_s)
        if vga:
            add_colour("vga_wide", time_s, rgb, camera, delay_s=delay_s)
        add_file("lowres_depth", time_s, encode_depth_png(lidar.depth_m))
        add_file("confidence", time_s, codecs.encode_png(lidar.confidence))
        if index in scene.laser_depths_m:
            add_file("highres_depth", time_s, encode_depth_png(scene.laser_depths_m[index]))
        if index < 2:
            add_colour("ultrawide", time_s + 0.007, rgb[::-1].copy(), camera)  # flipped, to expose any use
        rotation = camera.world_from_camera[:3, :3].T
        rotation_vector = Rotation.from_matrix(rotation).as_rotvec() if np.isfinite(rotation).all() else [np.nan] * 3
        timestamp = f"{START_UPTIME_S + time_s + (0.0006, -0.0006, 0.0002)[index % 3]:.8f}"
        trajectory.append([timestamp, *rotation_vector, *(-rotation @ camera.position)])
    files = {
        "lowres_wide.traj": encode_table(trajectory, " "),
        f"{directory.name}_3dod_annotation.json": encode_json({"data": []}),
    }
    for asset, members in assets.items():
        files |= {f"{asset}.zip": encode_zip({f"{asset}/": b""} | members)} if zipped else members
    return write_files(directory, files)


def _get_arkitscenes_stem(video_id, time_s):
    return f"{video_id}_{START_UPTIME_S + round(time_s, 3):.3f}"


def write_plain(directory, scene, *, depth="png", per_frame_intrinsics=True, times=True, confidence=True):
    """Write the plain layout, with poses in the scene's world frame."""
    encode = {"png": encode_depth_png, "npy": encode_npy, "exr": encode_exr}[depth]
    files = {}
    rows = [["name", "time", "x", "y", "z", "qx", "qy", "qz", "qw", "fx", "fy", "cx", "cy"]]
    for index, time_s, camera, rgb, lidar in scene.iter_frames():
        name = f"{index:06}"
        rows.append(
            [name, time_s, *camera.position, *get_quaternion(camera.world_from_camera), *get_intrinsics(camera)]
        )
        files |= {f"images/{name}.jpg": encode_jpeg(rgb), f"depth/{name}.{depth}": encode(lidar.depth_m)}
        if confidence:
            files[f"confidence/{name}.png"] = codecs.encode_png(lidar.confidence)
    if not per_frame_intrinsics:
        files["intrinsics.csv"] = encode_table([row[-4:] for row in rows[:2]], ",")
        rows = [row[:-4] for row in rows]
    files["poses.csv"] = encode_table(rows if times else [[row[0], *row[2:]] for row in rows], ",")
    return write_files(directory, files)


def _get_arkit_pose(camera, world_from_scene=Y_UP_FROM_Z_UP):
    return world_from_scene @ camera.world_from_camera @ _OPENCV_FROM_OPENGL


@dataclass(frozen=True)
class ExportFormat:
    write: Callable
    """Writes (directory, scene), and returns the path that a user would pass as SOURCE."""
    get_world_from_scene: Callable
    """Maps a scene to the 4x4 transform from its world frame to that of the poses that a reader should return."""
    get_frame_name: Callable
    """Maps (scene, index) to the colour file's name."""


def _create_format(writer, pattern, world_from_scene=lambda scene: Y_UP_FROM_Z_UP, **options):
    def get_frame_name(scene, index):
        time_s = scene.times_s[index]
        return pattern.format(
            index=index, timestamp=_get_polycam_timestamp_us(time_s), stem=_get_arkitscenes_stem(VIDEO_ID, time_s)
        )

    return ExportFormat(partial(writer, **options), world_from_scene, get_frame_name)


def _write_under_video_id(directory, scene, **options):
    """Write under `VIDEO_ID`: frame names contain the directory's name, which `get_frame_name` has to know."""
    return write_arkitscenes(directory / VIDEO_ID, scene, **options)


def _get_identity_transform(scene):
    return np.eye(4)


FORMATS = {
    "stray": _create_format(write_stray, "{index:06}"),
    "stray-2022": _create_format(write_stray, "{index:06}", layout="2022"),
    "stray-2021": _create_format(write_stray, "{index:06}", layout="2021"),
    "stray-b-frames": _create_format(write_stray, "{index:06}", b_frames=True),
    "stray-hidden": _create_format(write_stray, "{index:06}", first_frame="hidden"),
    "stray-missing": _create_format(write_stray, "{index:06}", first_frame="missing"),
    "polycam": _create_format(write_polycam, "{timestamp}.jpg"),
    "polycam-uncorrected": _create_format(write_polycam, "{timestamp}.jpg", corrected=False),
    "r3d": _create_format(write_record3d, "{index}.jpg"),
    "r3d-old": _create_format(write_record3d, "{index}.jpg", _get_first_camera_from_scene, legacy=True),
    "record3d-exr": _create_format(write_record3d, "{index}.jpg", variant="exr"),
    "scannerapp": _create_format(write_scannerapp, "frame_{index:05}.jpg"),
    "arkitscenes": _create_format(_write_under_video_id, "{stem}.png", _get_identity_transform),
    "arkitscenes-zipped": _create_format(_write_under_video_id, "{stem}.png", _get_identity_transform, zipped=True),
    "plain": _create_format(write_plain, "{index:06}.jpg", _get_identity_transform),
    "plain-npy": _create_format(write_plain, "{index:06}.jpg", _get_identity_transform, depth="npy"),
}
