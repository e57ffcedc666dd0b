"""The reconstruction from ultrawide frames, on a slanted wall of which the mesh has only the left part."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image import codecs
from splatlabel.common.scan.frames import Frame
from splatlabel.common.splat.confidence import compute_uncertainty, encode_confidence
from splatlabel.stages.fit.support import compute_view_support
from splatlabel.stages.fuse import FuseSettings
from splatlabel.stages.fuse.plane_fitting import flatten_planar_regions
from splatlabel.stages.fuse.tsdf import TsdfInput, fuse_tsdf
from splatlabel.stages.fuse.ultrawide.completion import complete_mesh

PINHOLE = Pinhole(120, 120, 79.5, 59.5, 160, 120)
DISTANCE_M = 2.0
VOXEL_M = 0.025
WALL_SLOPE = 0.2  # z = DISTANCE_M + WALL_SLOPE x
SETTINGS = FuseSettings(max_volume_mb=32)
NOISE = cv2.GaussianBlur(np.random.default_rng(0).normal(128, 200, (400, 400)).astype(np.float32), (0, 0), 1.5)
UNSEEN = np.s_[25:95, 95:125]  # in the middle view


def make_frame(stream, time_ns, x_m):
    pose = np.eye(4)
    pose[0, 3] = x_m
    return Frame(stream=stream, time_ns=time_ns, camera=Camera(PINHOLE, pose), chosen=True)


def render_wall_depth(camera):
    return (DISTANCE_M + WALL_SLOPE * float(camera.position[0])) / (1 - WALL_SLOPE * PINHOLE.compute_rays()[..., 0])


def make_views(texture, ultrawide_x_m):
    def read_rgb(frame):
        texels = frame.camera.unproject_depth(render_wall_depth(frame.camera))[..., :2] * 60 + 200
        return np.dstack([cv2.remap(texture, texels, None, cv2.INTER_LINEAR).clip(0, 255).astype(np.uint8)] * 3)

    frames = {
        "wide": [make_frame("wide", 0, -1.2)],
        "ultrawide": [make_frame("ultrawide", index, x_m) for index, x_m in enumerate(ultrawide_x_m)],
    }
    return SimpleNamespace(get_training_frames=frames.get, read_rgb=read_rgb, world_up=np.array([0.0, -1, 0]))


@pytest.fixture(scope="module")
def measured():
    """Return the mesh of the wide view, and its planes."""
    camera = make_frame("wide", 0, -1.2).camera
    depth_m = render_wall_depth(camera)
    view = TsdfInput(camera=camera, depth_m=depth_m, weights=np.ones_like(depth_m), rgb=np.zeros((120, 160, 3), "u1"))
    return flatten_planar_regions(fuse_tsdf(lambda: iter([view]), VOXEL_M, 32 << 20)[0], DISTANCE_M)


def complete_wall(measured, texture, *, baseline_m=0.6, pixel_class=0):
    """Return the views, the completion, and its depth and the true depth where only the ultrawide saw the wall."""
    mesh, planes = measured
    views = make_views(texture, np.linspace(-baseline_m / 2, baseline_m / 2, 5))
    masks = SimpleNamespace(classify_frame_without_lidar=lambda *_: np.full((30, 40), pixel_class, np.uint8))
    completion = complete_mesh(
        mesh, views, masks, SETTINGS, planes=planes, regions=[], distance_m=DISTANCE_M, voxel_m=VOXEL_M
    )
    camera = make_frame("ultrawide", 0, 0).camera
    return views, completion, Raycaster(completion.mesh).render_depth(camera)[UNSEEN], render_wall_depth(camera)[UNSEEN]


def compute_new_support(views, completion, measured):
    """Return the median support of the new vertices from the ultrawide alone."""
    loader = SimpleNamespace(
        load_stereo_depth=lambda frame: codecs.decode_depth(completion.stereo_depth[frame.time_ns])
    )
    ultrawide = SimpleNamespace(
        get_training_frames={"wide": [], "ultrawide": views.get_training_frames("ultrawide")}.get
    )
    means = torch.from_numpy(completion.mesh.vertices_m[len(measured[0].vertices_m) :])
    return compute_view_support(means, ultrawide, loader, DISTANCE_M).median()


def test_textured_wall_is_reconstructed_with_weak_support(measured):
    views, completion, depth_m, expected_m = complete_wall(measured, NOISE)
    np.testing.assert_allclose(depth_m, expected_m, rtol=0.005)
    support = compute_new_support(views, completion, measured)
    assert support > 0.1
    assert encode_confidence(compute_uncertainty(support[None]).numpy()) < 136


def test_measured_surface_is_unchanged(measured):
    _, completion, _, _ = complete_wall(measured, NOISE)
    camera = make_frame("wide", 0, -1.2).camera
    before_m, after_m = (Raycaster(mesh).render_depth(camera)[3:-3, 3:-3] for mesh in (measured[0], completion.mesh))
    np.testing.assert_array_equal(after_m, before_m)


def test_blank_wall_takes_the_adjoining_plane_without_support(measured):
    views, completion, depth_m, expected_m = complete_wall(measured, np.full_like(NOISE, 128))
    np.testing.assert_allclose(depth_m, expected_m, rtol=0.005)
    assert compute_new_support(views, completion, measured) == 0


def test_plane_is_not_extended_across_an_image_edge(measured):
    texture = np.full_like(NOISE, 128)
    texture[:, 203:] = 160
    assert not complete_wall(measured, texture)[2].any()


@pytest.mark.parametrize("arguments", [{"baseline_m": 0.02}, {"pixel_class": 2}], ids=["no_parallax", "moving"])
def test_nothing_is_added_without_evidence(measured, arguments):
    assert complete_wall(measured, NOISE, **arguments)[1].mesh is measured[0]
