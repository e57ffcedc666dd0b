"""Moving objects, occluders and LiDAR outliers in front of a textured wall, from `fuse` through `render`."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import pytest

from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import erode_mask
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.label_format import LabelFormat
from splatlabel.common.scan.frames import load_frames, save_frames
from splatlabel.common.scan.image_table import ImageTableReader, write_image_table
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.views import VIEW_IMAGE_COLUMNS, Views
from tests.support.stage_harness import PINHOLE, StageHarness, compute_angles_degrees, create_camera_at

FRAME_COUNT = 16
LIDAR_SIZE = (84, 63)
TRUSTED_CONFIDENCE = 128
SKIN = (215, 150, 120)
WALL_TEXTURE = cv2.resize(np.random.default_rng(0).integers(90, 150, (40, 40), np.uint8), (400, 400))
FINGER = np.s_[70:, 30:70]


@dataclass
class Labels:
    """Arrays of all frames, and the fused mesh's vertices."""

    depth_m: np.ndarray
    normals: np.ndarray
    is_trusted: np.ndarray
    is_moving: np.ndarray
    vertices_m: np.ndarray


def render_view(camera_x_m, card_x_m=None, *, wall_m=2.0, card_colour=SKIN):
    """Return the camera, colour and true depth of the wall, with a card at half its distance."""
    camera = create_camera_at(camera_x_m)
    rays = PINHOLE.compute_rays()
    columns, rows = (200 + 120 * (rays[..., axis] + (axis == 0) * camera_x_m / wall_m) for axis in (0, 1))
    rgb = cv2.remap(WALL_TEXTURE, np.float32(columns), np.float32(rows), cv2.INTER_LINEAR)[..., None].repeat(3, 2)
    depth_m = np.full(rgb.shape[:2], wall_m, np.float32)
    if card_x_m is not None:
        is_card = (abs(rays[..., 0] * wall_m / 2 + camera_x_m - card_x_m) < 0.12) & (abs(rays[..., 1]) < 0.3)
        rgb[is_card] = card_colour
        depth_m[is_card] = wall_m / 2
    return camera, rgb, depth_m


def measure_lidar(depth_m):
    blurred_m = cv2.GaussianBlur(cv2.resize(depth_m, LIDAR_SIZE, interpolation=cv2.INTER_AREA), (3, 3), 0.6)
    return Lidar(blurred_m, np.full(blurred_m.shape, 2, np.uint8))


def create_harness(directory, views, lidars=None):
    harness = StageHarness(directory)
    lidars = lidars or [measure_lidar(depth_m) for *_, depth_m in views]
    harness.stub_select_stage([(camera, rgb, lidar) for (camera, rgb, _), lidar in zip(views, lidars, strict=True)])
    return harness


def label_views(harness, **render_settings):
    harness.run("depth")
    harness.run("normals")
    harness.run("fuse", refine_poses=False)
    harness.run("fit", steps=0)
    harness.run("render", **render_settings)
    return Labels(
        depth_m=np.array(harness.read_images("render", "depth", codecs.decode_depth)),
        normals=np.array(harness.read_images("render", "normals", codecs.decode_normals)),
        is_trusted=np.array(harness.read_images("render", "confidence", codecs.decode_grey)) >= TRUSTED_CONFIDENCE,
        is_moving=np.array(harness.read_images("render", "motion", codecs.decode_grey)) > 0,
        vertices_m=Mesh.load(harness.get_file_path("fuse", artifacts.MESH)).vertices_m,
    )


def get_true_depth_m(views):
    return np.array([depth_m for *_, depth_m in views])


def create_pan(card_positions_m=(None,) * FRAME_COUNT, *, extent_m=0.3, **options):
    positions_m = np.linspace(-extent_m, extent_m, FRAME_COUNT)
    return [render_view(x_m, card_x_m, **options) for x_m, card_x_m in zip(positions_m, card_positions_m, strict=True)]


WALKING = np.linspace(0.2, -0.2, FRAME_COUNT)
MOVED_ONCE = [-0.2] * (FRAME_COUNT // 2) + [0.2] * (FRAME_COUNT // 2)


@pytest.mark.parametrize(
    "views",
    [create_pan(WALKING), create_pan(MOVED_ONCE, extent_m=0.1), create_pan(WALKING, extent_m=0)],
    ids=["walking", "moved once", "tripod"],
)
def test_moving_object_has_its_own_depth_and_leaves_no_ghost(tmp_path, views):
    labels = label_views(create_harness(tmp_path, views))
    true_depth_m = get_true_depth_m(views)
    is_card = true_depth_m < 1.5
    assert (labels.vertices_m[:, 2] > 1.9).all()
    assert (labels.is_moving & is_card).sum() / (labels.is_moving | is_card).sum() > 0.95
    assert (abs(labels.depth_m - true_depth_m) > 0.03)[labels.is_trusted].mean() < 0.001
    assert labels.is_trusted[is_card].mean() > 0.7
    assert labels.is_trusted[~is_card].mean() > 0.85
    assert np.median(compute_angles_degrees(labels.normals[is_card], np.array([0, 0, 1.0]))) < 2


def test_moving_object_with_the_wall_colour_is_detected(tmp_path):
    views = create_pan(WALKING, card_colour=(120, 120, 120))
    labels = label_views(create_harness(tmp_path, views))
    true_depth_m = get_true_depth_m(views)
    assert labels.is_moving[true_depth_m < 1.5].mean() > 0.9
    assert (abs(labels.depth_m - true_depth_m) > 0.03)[labels.is_trusted].mean() < 0.002


def test_static_object_and_exposure_change_are_not_motion(tmp_path):
    views = create_pan([0.0] * FRAME_COUNT)
    gains = np.linspace(0.6, 1.15, FRAME_COUNT)
    views = [(camera, np.uint8(rgb * gain), depth_m) for (camera, rgb, depth_m), gain in zip(views, gains, strict=True)]
    labels = label_views(create_harness(tmp_path, views))
    assert not labels.is_moving.any()
    assert (abs(labels.vertices_m[:, 2] - 1) < 0.02).sum() > 100


@pytest.mark.parametrize("occluded_indices", [[1, 2, 9, 10], list(range(FRAME_COUNT))], ids=["finger", "gripper"])
@pytest.mark.parametrize("lidar_m", [None, 0.15, 0], ids=["colour only", "too near", "hole"])
def test_unmeasured_occluder_never_gets_the_background_depth(tmp_path, occluded_indices, lidar_m):
    views = create_pan(extent_m=0.8)
    lidars = [measure_lidar(depth_m) for *_, depth_m in views]
    for index in occluded_indices:
        views[index][1][FINGER] = SKIN
        if lidar_m is not None:
            lidars[index].depth_m[35:, 15:35] = lidar_m
            lidars[index].confidence[35:, 15:35] = 0
    labels = label_views(create_harness(tmp_path, views, lidars))
    assert not labels.depth_m[occluded_indices, *FINGER].any()
    assert labels.is_moving[occluded_indices, *FINGER].all()
    assert labels.is_trusted[:, :40, 20:-20].mean() > 0.95


def test_user_mask_keeps_a_resting_object_out_of_the_mesh(tmp_path, monkeypatch):
    views = create_pan([0.0] * FRAME_COUNT)
    harness = create_harness(tmp_path, views)
    is_card = get_true_depth_m(views) < 1.5
    masks = {frame.time_ns: mask for frame, mask in zip(harness.frames, is_card, strict=True)}
    monkeypatch.setattr(Views, "read_user_mask", lambda _, frame: masks[frame.time_ns])
    labels = label_views(harness)
    assert (labels.vertices_m[:, 2] > 1.9).all()
    assert labels.is_moving[is_card].all()
    assert np.median(labels.depth_m[is_card]) == pytest.approx(1, abs=0.002)


def test_user_mask_of_an_unmeasured_gripper_on_a_tripod_has_no_label(tmp_path, monkeypatch):
    views = create_pan(extent_m=0)
    mask = np.zeros(PINHOLE.size[::-1], bool)
    mask[FINGER] = True
    monkeypatch.setattr(Views, "read_user_mask", lambda *_: mask)
    labels = label_views(create_harness(tmp_path, views))
    assert not labels.depth_m[:, mask].any()
    assert labels.is_moving[:, mask].all()


def test_moving_object_with_low_confidence_is_in_the_motion_mask(tmp_path):
    views = create_pan(WALKING)
    lidars = [measure_lidar(depth_m) for *_, depth_m in views]
    for lidar in lidars:
        lidar.confidence[lidar.depth_m < 1.9] = 0
    labels = label_views(create_harness(tmp_path, views, lidars))
    is_card = get_true_depth_m(views) < 1.5
    assert labels.is_moving[is_card].mean() > 0.7
    assert not labels.is_trusted[np.array([erode_mask(mask, 1) for mask in is_card])].any()


def test_unchosen_frame_labels_a_moving_object_only_with_its_own_lidar(tmp_path):
    views = create_pan(WALKING, extent_m=0.05)
    harness = create_harness(tmp_path, views)
    stored_files = harness.manifests["select"].files

    def reject_odd_frames(job):
        frames = load_frames(harness.get_file_path("select", artifacts.FRAMES))
        frames = [replace(frame, chosen=index % 2 == 0) for index, frame in enumerate(frames)]
        save_frames(job.create_output_path(artifacts.FRAMES), frames)
        table = ImageTableReader(harness.get_file_path("select", "wide.parquet"))
        rows = []
        for index, frame in enumerate(frames):
            columns = ["rgb"] if index % 4 == 1 else VIEW_IMAGE_COLUMNS
            rows.append((frame.time_ns, {column: table.read(frame.time_ns, column) for column in columns}))
        write_image_table(job.create_output_path(LabelFormat("all").table_name), VIEW_IMAGE_COLUMNS, rows)
        job.uploaded_files.update(stored_files)
        return harness.manifests["select"].facts

    harness.run("select", reject_odd_frames)
    labels = label_views(harness, frames="all")
    true_depth_m = get_true_depth_m(views)
    is_card = true_depth_m < 1.5
    without_lidar, with_lidar = np.s_[1::4], np.s_[3::4]
    assert not labels.depth_m[without_lidar][is_card[without_lidar]].any()
    assert (abs(labels.depth_m - true_depth_m)[with_lidar][is_card[with_lidar]] < 0.02).mean() > 0.9
    assert labels.is_moving[1::2][is_card[1::2]].all()
    assert labels.is_trusted[1::2].mean() > 0.15


def test_lidar_error_at_close_range_leaves_no_crater(tmp_path):
    distant_views = create_pan(extent_m=0.05, wall_m=0.45)
    close_views = [render_view(x_m, wall_m=0.2) for x_m in (-0.01, 0, 0.01)]
    close_views = [(create_camera_at(camera.position[0], 0, 0.25), *images) for camera, *images in close_views]
    lidars = [measure_lidar(depth_m) for *_, depth_m in distant_views + close_views]
    for lidar in lidars[FRAME_COUNT:]:
        lidar.depth_m[15:50, 20:65] += 0.03
    labels = label_views(create_harness(tmp_path, distant_views + close_views, lidars))
    errors_m = abs(labels.depth_m - get_true_depth_m(distant_views + close_views))
    assert errors_m[labels.is_trusted].max() < 0.006
    assert labels.is_trusted[:FRAME_COUNT].mean() > 0.9
