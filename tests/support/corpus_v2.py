"""One simulated scene, as schema v1 and as schema v2. The v2 files are written here with Rerun's logging API."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import rerun as rr
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.rrd.scan_writer import write_source_layers
from splatlabel.common.scan.frames import load_frames
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.simulate.scan import simulate_recording
from tests.support.runs import MINIMAL_SETTINGS, PipelineOutput, run_pipeline

SCENE = Simulation(seed=5, seconds=2, fps=10, size=192)
SEGMENT_ID = "47115416"
CORPUS_OPTIONS = [
    "--preset=offline",
    *(f"--set={setting}" for setting in MINIMAL_SETTINGS),
    "--set=evaluate.max_frames=3",
]

# Spelled out here, so that the tests do not depend on the paths in `entities`.
RIG = "/world/rig_00"
WIDE = "/world/rig_00/cam_00"
ULTRAWIDE = "/world/rig_00/cam_01"
GT = "/world/gt"
GT_PINHOLE = f"{GT}/rig_00/cam_00/pinhole"
WORLD_FROM_GT = Rotation.from_euler("zyx", (1.9, 0.4, -0.2)).as_matrix(), np.array([3.0, -1.0, 0.5])


@cache
def get_rig():
    return Rig(SCENE)


@cache
def get_recording():
    """Return the simulated recording with lists instead of generators, so that it can be written repeatedly."""
    recording = simulate_recording(SCENE)
    cameras = {name: replace(camera, samples=list(camera.samples)) for name, camera in recording.cameras.items()}
    del cameras["ultrawide"].samples[4:]  # saves time: every run renders each ultrawide frame
    return replace(
        recording,
        segment=SEGMENT_ID,
        cameras=cameras,
        lidar=list(recording.lidar),
        laser_depths_m=list(recording.laser_depths_m),
    )


def get_laser_times_ns():
    return [time_ns for time_ns, _ in get_recording().laser_depths_m]


def prepare_layer_path(root, layer, segment=SEGMENT_ID):
    (root / layer).mkdir(parents=True, exist_ok=True)
    return root / layer / f"{segment}.rrd"


@dataclass(frozen=True)
class CorpusScene:
    v1_root: Path
    v2_root: Path
    v1_output: PipelineOutput
    """The pipeline's output for `v1_root`."""

    def assert_selection_matches_v1(self, output_root):
        """Assert that the files of `select` are byte-identical to those for `v1_root`."""
        for name in ("frames.parquet", "wide.parquet", "ultrawide.parquet", "lidar.parquet"):
            expected_bytes = self.v1_output.get_file_path("select", name).read_bytes()
            assert PipelineOutput(output_root, SEGMENT_ID).get_file_path("select", name).read_bytes() == expected_bytes

    def assert_v2_labels_match_v1(self, output_root):
        """Compare all but the ultrawide images, which differ slightly because v2 has another lens model."""
        v2_output = PipelineOutput(output_root, SEGMENT_ID)
        v1_output = self.v1_output
        frames = (load_frames(output.get_file_path("select", "frames.parquet")) for output in (v2_output, v1_output))
        for frame, v1_frame in zip(*frames, strict=True):
            assert (frame.stream, frame.time_ns, frame.chosen) == (v1_frame.stream, v1_frame.time_ns, v1_frame.chosen)
            np.testing.assert_allclose(frame.camera.world_from_camera, v1_frame.camera.world_from_camera, atol=1e-6)
            np.testing.assert_allclose(frame.camera.pinhole.to_matrix(), v1_frame.camera.pinhole.to_matrix(), atol=0.3)
        expected_bytes = v1_output.get_file_path("select", "wide.parquet").read_bytes()
        assert v2_output.get_file_path("select", "wide.parquet").read_bytes() == expected_bytes
        assert v2_output.scores["laser"]["frames"] == v1_output.scores["laser"]["frames"]
        for name, scores in v1_output.scores["laser"]["candidates"].items():
            np.testing.assert_allclose(
                v2_output.scores["laser"]["candidates"][name]["median_mm"], scores["median_mm"], 0.1
            )


@cache
def get_corpus_scene(base_directory):
    root = base_directory / "corpus-scene"
    write_source_layers(get_recording(), lambda layer: prepare_layer_path(root / "v1", layer))
    write_v2_layers(root / "v2")
    return CorpusScene(root / "v1", root / "v2", run_pipeline(root / "v1", root / "out", CORPUS_OPTIONS))


def write_v2_layers(root):
    scan = get_recording()
    with _open_layer(root, "base") as stream:
        stream.log("/world", rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        stream.log(RIG, rr.AnyValues(schema_version="arkitscenes:v2", reference="cam_00", num_cameras=2), static=True)
        stream.send_property("capture", rr.AnyValues(visit_id=421378, split="Validation", uptime_epoch_seconds=12.5))
        stream.send_property("quality", rr.AnyValues(pose_fit_translation_rms_m=0.01, orientation_ambiguous=False))
    with _open_layer(root, "calibration") as stream:
        _log_calibration(stream, scan)
    for name, entity in (("wide", WIDE), ("ultrawide", ULTRAWIDE)):
        with _open_layer(root, f"video_{name}") as stream:
            stream.log(f"{entity}/pinhole/video", rr.VideoStream(codec=rr.VideoCodec.AV1), static=True)
            for sample in scan.cameras[name].samples:
                packet = rr.VideoStream.from_fields(sample=sample.packet, is_keyframe=sample.is_keyframe)
                _log_at(stream, sample.time_ns, f"{entity}/pinhole/video", packet)
    with _open_layer(root, "arkit_depth") as stream:
        for time_ns, lidar in scan.lidar:
            _log_at(stream, time_ns, f"{WIDE}/pinhole_lowres/depth", _make_depth_image(lidar.depth_m))
            _log_at(stream, time_ns, f"{WIDE}/pinhole_lowres/confidence", rr.SegmentationImage(lidar.confidence))
    for layer, entity in {"imu": f"{RIG}/imu_00/accel", "arkit_mesh": "/world/arkit_mesh"}.items():
        with _open_layer(root, layer) as stream:
            _log_at(stream, 0, entity, rr.Scalars([0.0, 0.0, 9.8]))
    write_laser_layers(root, get_laser_times_ns(), rotation_count=1)


def write_laser_layers(root, times_ns, *, rotation_count=0, pose_rotation_count=None, tilt_degrees=0):
    """Write laser depth that has a separate field of view, principal point and world frame.

    The images are rotated by `rotation_count` x 90 degrees. `pose_rotation_count` and `tilt_degrees` corrupt the poses.
    """
    rotation, translation_m = WORLD_FROM_GT
    with _open_layer(root, "gt_depth") as depth_stream, _open_layer(root, "gt_poses") as pose_stream:
        pose_stream.log(GT, rr.Transform3D(translation=translation_m, mat3x3=rotation), static=True)
        pose_stream.send_property("gt", rr.AnyValues(provenance="ca1m-v1", umeyama_rms_m=0.01))
        for time_ns in times_ns:
            wide = get_rig().get_true_camera(time_ns * 1e-9)
            laser_camera = Camera(Pinhole(205, 205, 130, 93, 256, 192), wide.world_from_camera)
            depth_m = get_rig().trace_ground_truth(laser_camera).depth_m
            cx, cy = [(130, 93), (93, 255 - 130), (255 - 130, 191 - 93), (191 - 93, 130)][rotation_count]
            depth_m = np.rot90(depth_m, rotation_count)
            _log_at(depth_stream, time_ns, f"{GT_PINHOLE}/depth", _make_depth_image(depth_m))
            _log_at(pose_stream, time_ns, GT_PINHOLE, _make_pinhole(Pinhole(205, 205, cx, cy, *depth_m.shape[::-1])))
            angles = (-90 * (rotation_count if pose_rotation_count is None else pose_rotation_count), tilt_degrees)
            world_from_laser = (
                wide.world_from_camera[:3, :3] @ Rotation.from_euler("zx", angles, degrees=True).as_matrix().T
            )
            pose = rr.Transform3D(
                translation=rotation.T @ (wide.position - translation_m), mat3x3=rotation.T @ world_from_laser
            )
            _log_at(pose_stream, time_ns, f"{GT}/rig_00", pose)


def _open_layer(root, layer):
    stream = rr.RecordingStream("arkitscenes", recording_id=SEGMENT_ID, send_properties=False)
    stream.save(prepare_layer_path(root, layer))
    return stream


def _log_at(stream, time_ns, entity, archetype):
    stream.set_time("video_time", duration=np.timedelta64(int(time_ns), "ns"))
    stream.log(entity, archetype)


def _make_depth_image(depth_m):
    png = cv2.imencode(".png", np.rint(depth_m * 1000).astype(np.uint16))[1].tobytes()
    return rr.EncodedDepthImage(png, media_type="image/png", meter=1000.0)


def _make_pinhole(pinhole):
    return rr.Pinhole(image_from_camera=pinhole.to_matrix(), resolution=pinhole.size)


def _make_transform(matrix):
    quaternion = rr.Quaternion(xyzw=Rotation.from_matrix(matrix[:3, :3]).as_quat())
    return rr.Transform3D(translation=matrix[:3, 3], quaternion=quaternion)


def _log_calibration(stream, scan):
    for time_ns, pose in zip(scan.pose_times_ns, scan.world_from_rig, strict=True):
        _log_at(stream, time_ns, RIG, _make_transform(pose))
    for entity, camera in ((WIDE, scan.cameras["wide"]), (ULTRAWIDE, scan.cameras["ultrawide"])):
        stream.log(entity, _make_transform(camera.rig_from_camera), static=True)
        for time_ns, pinhole in zip(camera.pinhole_times_ns, camera.pinholes, strict=True):
            _log_at(stream, time_ns, f"{entity}/pinhole", _make_pinhole(pinhole))
    lens = {
        "simplecv.components.DistortionModel": "brown_conrady",
        "simplecv.components.DistortionCoefficients": _make_vector_component(_fit_opencv_coefficients()),
        "distortion_center_xy": np.array(get_rig().lens.centre_xy),
        "reference_dimensions_wh": np.array(get_rig().lens.reference_wh),
    }
    stream.log(f"{ULTRAWIDE}/pinhole", rr.AnyValues(**lens), static=True)


def _make_vector_component(values):
    return pa.array([values], pa.list_(pa.float32()))


def _fit_opencv_coefficients():
    """Fit OpenCV's rational model to Apple's polynomial by least squares, as the corpus's converter does."""
    pinhole = get_rig().ultrawide_pinhole
    undistorted_xy = np.random.default_rng(0).uniform(0.02, 0.98, (300, 2)) * pinhole.size
    distorted_xy = get_rig().lens.distort_points(undistorted_xy, pinhole)
    x, y = ((undistorted_xy - (pinhole.cx, pinhole.cy)) / pinhole.fx).T
    r2 = x**2 + y**2

    def compute_residuals(values):
        k1, k2, p1, p2, k3, k4, k5, k6 = values
        radial_factor = (1 + k1 * r2 + k2 * r2**2 + k3 * r2**3) / (1 + k4 * r2 + k5 * r2**2 + k6 * r2**3)
        distorted_normalised_xy = np.c_[
            x * radial_factor + 2 * p1 * x * y + p2 * (r2 + 2 * x**2),
            y * radial_factor + p1 * (r2 + 2 * y**2) + 2 * p2 * x * y,
        ]
        return np.r_[
            (distorted_normalised_xy * pinhole.fx + (pinhole.cx, pinhole.cy) - distorted_xy).ravel(), 0.1 * values
        ]

    return [*least_squares(compute_residuals, np.zeros(8)).x, *[0.0] * 6]
