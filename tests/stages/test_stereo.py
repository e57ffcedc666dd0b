"""Stereo, edge refinement and the default mask at depth edges, on small rendered scenes."""

import cv2
import numpy as np
import pytest

from splatlabel.common.image import codecs
from splatlabel.common.image.ops import dilate_mask, erode_mask
from splatlabel.common.labels.contradictions import find_bridged_pixels
from splatlabel.common.labels.edge_refinement import refine_edges
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.views import Views
from splatlabel.common.splat.confidence import quantise_confidence
from splatlabel.common.splat.label_renderer import RenderedLabels
from splatlabel.common.stereo.estimator import StereoEstimator
from splatlabel.common.stereo.reference import DepthPrior
from tests.support.printed_board import BOARD_NORMAL, THICKNESS_M, create_board_views, trace_board
from tests.support.stage_harness import (
    PINHOLE,
    StageHarness,
    compute_angles_degrees,
    compute_plane_depth_m,
    create_camera_at,
)

WALL_M, BAR_M = 2.0, 1.5
SHAPE = (252, 336)
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).random((900, 900), np.float32), (0, 0), 3)


def render_bars(camera, *, contrast, gain):
    """Return the photograph, the LiDAR and the true depth of three thin bars in front of a wall."""
    bar_x_m = camera.unproject_depth(np.full(SHAPE, BAR_M, np.float32))[..., 0]
    is_bar = (abs((bar_x_m + 0.05) % 0.1 - 0.05) < 0.018) & (abs(bar_x_m) < 0.15)
    depth_m = np.where(is_bar, np.float32(BAR_M), np.float32(WALL_M))
    x, y, _ = np.moveaxis(camera.unproject_depth(depth_m), -1, 0)
    shading = contrast * (cv2.remap(TEXTURE, 250 * x + 450, 250 * y + 450, cv2.INTER_LINEAR) - 0.5)
    rgb = gain * (np.where(is_bar[..., None], (170, 60, 50), (120, 130, 140)) + shading[..., None])
    lidar_m = cv2.GaussianBlur(cv2.resize(depth_m, (168, 126), interpolation=cv2.INTER_AREA), (0, 0), 1.5)
    return rgb.clip(0, 255).astype(np.uint8), Lidar(lidar_m, np.full(lidar_m.shape, 2, np.uint8)), depth_m


def refine_bars(directory, positions_m, *, contrast=800, create_prior_m=None, **masks):
    """Return the first view's refined depth, its prior, and its true depth. The views differ in exposure."""
    cameras = [create_camera_at(x, pinhole=PINHOLE.scale_to_size(*SHAPE[::-1])) for x in positions_m]
    views = [render_bars(camera, contrast=contrast, gain=1 + camera.position[0] / 2) for camera in cameras]
    harness = StageHarness(directory)
    harness.stub_select_stage([(camera, *view[:2]) for camera, view in zip(cameras, views, strict=True)])
    rgb, lidar, true_m = views[0]
    prior_m = create_prior_m(true_m) if create_prior_m else cv2.resize(lidar.depth_m, SHAPE[::-1])
    empty_mask = np.zeros(SHAPE, bool)
    prior = DepthPrior(
        rgb=rgb,
        depth_m=prior_m,
        relative_error=np.full(SHAPE, 0.005, np.float32),
        lidar=lidar,
        **{"moving_mask": empty_mask, "fixed_mask": empty_mask, **masks},
    )
    estimator = StereoEstimator(Views(harness.create_job("fuse")))
    return estimator.refine_depth(harness.frames[0], prior).depth_m, prior_m, true_m


POSITIONS_M = [0, -0.21, -0.13, -0.04, 0.05, 0.14, 0.22]


@pytest.mark.parametrize("contrast", [800, 0], ids=["textured", "blank"])
def test_stereo_separates_thin_bars_from_the_wall_between_them(tmp_path, contrast):
    depth_m, prior_m, true_m = refine_bars(tmp_path, POSITIONS_M, contrast=contrast)
    is_near_bar = dilate_mask(true_m < WALL_M, 6)
    assert abs(depth_m - true_m)[is_near_bar].mean() < 0.7 * abs(prior_m - true_m)[is_near_bar].mean()
    assert abs(depth_m - WALL_M)[~dilate_mask(is_near_bar, 12)].max() < 0.01


def test_stereo_corrects_a_shallow_dent_in_a_textured_wall(tmp_path):
    dent_m = 0.02 * np.exp(-np.square(np.indices(SHAPE) - np.array([126, 60])[:, None, None]).sum(0) / 450)
    depth_m, prior_m, true_m = refine_bars(tmp_path, POSITIONS_M, create_prior_m=lambda z_m: np.float32(z_m + dent_m))
    assert abs(depth_m - true_m)[dent_m > 0.01].mean() < 0.85 * abs(prior_m - true_m)[dent_m > 0.01].mean()


def test_stereo_leaves_the_prior_without_parallax(tmp_path):
    depth_m, prior_m, _ = refine_bars(tmp_path, [0, 0, 0, 0])
    np.testing.assert_array_equal(depth_m, prior_m)


def test_stereo_changes_neither_holes_nor_fixed_pixels(tmp_path):
    rows = np.indices(SHAPE)[0]

    def create_prior_m(true_m):
        return cv2.GaussianBlur(true_m, (0, 0), 3) * (rows >= 50)

    depth_m, prior_m, _ = refine_bars(tmp_path, POSITIONS_M, create_prior_m=create_prior_m, fixed_mask=rows >= 200)
    assert not depth_m[:50].any()
    np.testing.assert_allclose(depth_m[200:], prior_m[200:], rtol=1e-6)
    assert abs(depth_m - prior_m)[60:190].max() > 0.1


def create_step(column, left, right):
    return np.where(np.arange(1008)[:, None] < column, left, right)[None].repeat(60, 0)


@pytest.mark.parametrize(("right_colour", "expected_column"), [((60, 160, 60), 502), ((160, 60, 60), 500)])
def test_edge_moves_to_a_colour_edge_and_stays_without_one(right_colour, expected_column):
    depth_m = np.float32(create_step(500, 1, 2)[..., 0])
    refine_edges(depth_m, np.uint8(create_step(502, (160, 60, 60), right_colour))).apply(depth_m)
    np.testing.assert_array_equal(depth_m, create_step(expected_column, 1, 2)[..., 0])


def test_lidar_across_a_gap_does_not_outrank_a_splat_of_the_photographed_colour():
    is_gap = abs(np.indices(SHAPE)[1] - 168) < 8
    rgb = np.uint8(np.where(is_gap[..., None], (200, 200, 200), (90, 60, 30)))
    splat = RenderedLabels(np.float32(1 + is_gap), np.zeros((*SHAPE, 3), np.float32), np.ones(SHAPE, np.uint8), rgb)
    lidar = Lidar(np.float32(1 + 0.5 * is_gap), np.full(SHAPE, 2, np.uint8))
    assert find_bridged_pixels(splat, lidar, rgb)[is_gap].all()
    occluded_rgb = np.uint8(np.where(is_gap[..., None], (30, 60, 200), rgb))
    assert not find_bridged_pixels(splat, lidar, occluded_rgb)[erode_mask(is_gap, 2)].any()


def test_quantised_confidence_keeps_holes_and_the_default_mask():
    levels = np.arange(256, dtype=np.uint8)[None]
    quantised = quantise_confidence(levels)
    np.testing.assert_array_equal(quantised == 0, levels == 0)
    np.testing.assert_array_equal(quantised >= 128, levels >= 128)
    assert abs(quantised.astype(int) - levels).max() == 4


def test_printed_board_is_flat_and_its_side_is_sharper_than_in_the_lidar(tmp_path):
    views = create_board_views(view_count=12, long_side=672)
    harness = StageHarness(tmp_path)
    harness.stub_select_stage(views)
    for stage in ("depth", "normals", "fuse", "fit", "render"):
        harness.run(stage, **({"refine_poses": False} if stage == "fuse" else {}))
    labels = zip(
        views,
        harness.read_images("render", "depth", codecs.decode_depth),
        harness.read_images("render", "normals", codecs.decode_normals),
        harness.read_images("render", "confidence", codecs.decode_grey),
        strict=True,
    )
    error_ratios = []
    for (camera, _, lidar), depth_m, normals, confidence in labels:
        true_m, is_top, _ = trace_board(camera)
        is_print = erode_mask(is_top, 12)
        assert compute_angles_degrees(normals, camera.world_from_camera[2, :3])[is_print].mean() < 1.5
        assert depth_m[is_print].all()
        assert (confidence[is_print] >= 128).mean() > 0.99
        is_floor = true_m == compute_plane_depth_m(camera, BOARD_NORMAL, THICKNESS_M)
        is_behind_board = is_floor & np.roll(is_top, -5, 0) & ~np.roll(is_top, -1, 0)
        lidar_errors_m = abs(cv2.resize(lidar.depth_m, camera.pinhole.size) - true_m)
        error_ratios.append(abs(depth_m - true_m)[is_behind_board].mean() / lidar_errors_m[is_behind_board].mean())
    assert np.mean(error_ratios) < 0.85
